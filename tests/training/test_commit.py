"""The order in which a real save reaches storage, and a commit that fails."""

from pathlib import Path

import pytest

from tests.support.pretrain import TEXT_TRACKER, Pretrain, Run, trackers_in
from tests.training.conftest import ASYNC
from tests.training.probes import identity

pytestmark = pytest.mark.training

MODES = {"sync": "", "async": ASYNC}
STEPS = [3, 6, 7]


@pytest.fixture(scope="module", params=MODES)
def run(request: pytest.FixtureRequest) -> Run:
    return request.getfixturevalue("fast_run" if request.param == "sync" else "async_run")


def trackers(run: Run) -> list[str]:
    paths = trackers_in(run.checkpoints)
    assert run.checkpoints / TEXT_TRACKER in paths
    return list(map(str, paths))


def test_all_of_a_checkpoint_is_on_storage_before_a_tracker_names_it(run: Run) -> None:
    events = run.observed("fsync", "rename", "mkdir")
    for tracker in trackers(run):
        renames = [at for at, event in enumerate(events) if event.get("path") == tracker]
        for step, at in zip(STEPS, renames, strict=True):
            checkpoint = run.checkpoint(step)
            synced = [event["file"] for event in events[:at] if event["kind"] == "fsync"]
            for path in (checkpoint, *checkpoint.rglob("*")):
                assert identity(path.stat()) in synced, f"{path} was not yet synced in its final state"
            assert events[at]["file"] in synced, f"the new {tracker} was not yet synced"

            made = next(at for at, event in enumerate(events) if event.get("path") == str(checkpoint))
            inodes = [event["file"][0] for event in events[made:at] if event["kind"] == "fsync"]
            assert run.checkpoints.stat().st_ino in inodes, f"the name {checkpoint} was not yet synced"


def test_trackers_are_replaced_and_never_written_in_place(run: Run) -> None:
    assert not {event["path"] for event in run.observed("open_for_writing")} & set(trackers(run))
    for tracker in trackers(run):
        renames = [event for event in run.observed("rename") if event["path"] == tracker]
        # Each rename replaces, untouched, the file that the one before put there.
        later_states = [event["replaced"] for event in renames] + [identity(Path(tracker).stat())]
        assert later_states == [None] + [event["file"] for event in renames]


def test_the_last_rename_of_a_tracker_is_made_durable(run: Run) -> None:
    assert identity(run.checkpoints.stat()) in [event["file"] for event in run.observed("fsync")]


@pytest.mark.parametrize("mode", MODES)
def test_a_tracker_that_cannot_be_written_raises_on_every_rank(
    pretrain: Pretrain, tmp_path: Path, mode: str
) -> None:
    run = pretrain(tmp_path, f"--fast-ckpt --train-iters 6 {MODES[mode]}", fail_tracker_at_save=2)
    assert run.statuses == [1, 1]
    for output in run.outputs:
        assert all(word in output for word in ("SaveError", "rank 0", "ENOSPC", "latest_")), output
    assert run.tracked_step == 3
    assert run.saved_steps == [3]
    assert [line["step"] for line in run.log("failure")] == [6]
    assert any("ENOSPC" in alert.text for alert in run.wandb.alerts)
