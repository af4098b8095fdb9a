"""Megatron Bridge's real `pretrain` on two ranks, with our checkpoint manager."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.nemo_plugin.faults import flip_weight
from tests.nemo_plugin.runs import Run, Runner, assert_logged, host_rows, ranks_with_our_files

pytestmark = pytest.mark.bridge


@pytest.fixture(scope="module")
def bridge() -> Iterator[Runner]:
    with contextlib.closing(Runner("tests.nemo_plugin.bridge_jobs")) as runner:
        yield runner


@pytest.fixture(scope="module")
def runs(bridge: Runner, tmp_path_factory: pytest.TempPathFactory) -> dict[str, Run]:
    # The async write goes on only once training is at step 5, so a poll that waited for it would fail.
    held = {"async_save": True, "use_persistent_ckpt_worker": False, "faults": {"hold": "iter_0000003"}}
    return {
        "sync": bridge(tmp_path_factory.mktemp("sync"), "script", ranks=2).succeeded(),
        "async": bridge(tmp_path_factory.mktemp("async"), ranks=2, **held).succeeded(),
    }


@pytest.mark.parametrize("case", ["sync", "async"])
def test_saves_are_ours_and_logged_and_stock_resumes(
    bridge: Runner, runs: dict[str, Run], case: str, tmp_path: Path
) -> None:
    run = runs[case]
    assert_logged(run, [3, 6, 7])
    assert [save["asynchronous"] for save in run.log("save")] == [case == "async"] * 3
    assert [ranks_with_our_files(path) for path in run.checkpoints.glob("iter_*")] == [{0, 1}] * 3
    assert (run.checkpoints / "latest_checkpointed_iteration.txt").read_text() == "7"
    losses = host_rows(run, "lm loss")
    assert [step for step, _ in losses] == [1, 2, 3, 4, 5, 6, 7]

    resumed = bridge(tmp_path, ranks=2, plugin=False, load=str(run.checkpoints), ckpt_step=3, save=None)
    assert host_rows(resumed.succeeded(), "lm loss") == losses[3:]


def test_loads_are_verified_and_logged(bridge: Runner, runs: dict[str, Run], tmp_path: Path) -> None:
    flip_weight(runs["sync"].copy_to(tmp_path).checkpoints / "iter_0000007", "linear_fc1.weight")
    failed = bridge(tmp_path, ranks=2)
    assert all(e.startswith("DamagedCheckpointError") and "linear_fc1.weight" in e for e in failed.errors)
    assert [alert.title for alert in failed.wandb.alerts] == ["Resume failed"]

    run = bridge(tmp_path, ranks=2, ckpt_step=6).succeeded()
    assert host_rows(run, "lm loss") == host_rows(runs["sync"], "lm loss")[6:]
    assert [(row["step"], row["load_s"] > 0, row["load_bytes"] > 0) for row in run.rows("load_s")] == [
        (6, True, True)
    ]


def test_a_failed_save_stops_every_rank_and_moves_no_tracker(bridge: Runner, tmp_path: Path) -> None:
    run = bridge(tmp_path, ranks=2, faults={"disk_full_at": "iter_0000006", "on_rank": 1})
    assert all(e.startswith("SaveError") and "rank 1" in e and "ENOSPC" in e for e in run.errors)
    assert (run.checkpoints / "latest_checkpointed_iteration.txt").read_text() == "3"
    assert [row["step"] for row in run.rows("failed")] == [6]


def test_bridge_refuses_the_class_without_the_import(bridge: Runner, tmp_path: Path) -> None:
    assert "allowlist" in bridge(tmp_path, register=False).errors[0]
