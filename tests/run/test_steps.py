"""The public `Run` on one rank, without a process group."""

import errno
import itertools
import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatron_plugin import DamagedCheckpointError, FastCkptError, Run
from megatron_plugin.format.lineage import LINEAGE_FILE
from megatron_plugin.format.manifest import STEP_MANIFEST
from megatron_plugin.timing.reporter import reporter
from tests.run.loops import logged, moments, restart, resume, save, steps_in, version_by_stock, weights
from tests.support import faults
from tests.support.crash import Disk, read_journal, recording

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
both_ways = pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])


def train(directory, *numbers, **settings):
    with Run(directory, **settings) as run:
        resume(run)
        for number in numbers:
            save(run, number, number)


@both_ways
def test_a_step_of_several_saves_has_one_record_and_stock_loads_it(tmp_path, asynchronous):
    with Run(tmp_path) as run:
        assert resume(run) == (0, None)
        save(run, 7, 1, asynchronous=asynchronous)
    assert version_by_stock(tmp_path / "step-7") == 1
    assert restart(tmp_path) == (7, 1)
    reporter.flush()
    (record,), (load,) = logged(tmp_path, "save"), logged(tmp_path, "load")
    data = sum(path.stat().st_size for path in tmp_path.glob("step-7/*/*.distcp"))
    assert (record["step"], record["path"], record["bytes"]) == (7, f"{tmp_path}/step-7", data + 1)
    assert record["asynchronous"] is asynchronous and record["backend"] in ("direct", "buffered")
    assert (load["step"], load["path"]) == (7, f"{tmp_path}/step-7")


@both_ways
def test_a_kill_or_a_power_loss_at_any_file_operation_leaves_the_old_step_or_the_new(tmp_path, asynchronous):
    (root := tmp_path / "root").mkdir()
    history = [(1, 1), (2, 2), (2, 3)]  # The last replaces a step.
    with recording(str(root), tmp_path / "journal") as mark:
        for done, (number, version) in enumerate(history, 1):
            with Run(root / "run", keep=1, backend="buffered", log_file="/dev/null") as run:
                resume(run)
                save(run, number, version, asynchronous=asynchronous)
                run.wait()
                mark(done)
    disk, done, seen, after = Disk(), 0, set(), tmp_path / "after"
    outcomes = [(0, None), *history]
    for call, *details in read_journal(tmp_path / "journal"):
        if call == "mark":
            (done,) = details
        else:
            disk.apply(call, *details)
        for survives in (True, False) if call in ("fsync", "mark") else (True,):
            disk.write_out(after, keeps_data=survives, keeps_name=lambda: survives)  # noqa: B023
            seen.add(outcome := restart(after / "run", log_file="/dev/null"))
            assert outcome in outcomes[done : done + 2], (call, details[:1], survives)
            if done > 1:
                assert restart(after / "run", 2, log_file="/dev/null") in outcomes[done : done + 2]
            shutil.rmtree(after)
    assert seen == set(outcomes) and steps_in(root / "run") == ["step-2-v2"]


def flip(path):
    faults.flip_bit(path, path.stat().st_size // 2)


def swap_in_another_save(path):
    shutil.rmtree(path.parent)
    shutil.copytree(path.parent.parent.with_name("step-1") / path.parent.name, path.parent)


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        *itertools.product(
            ["weights/__0_0.distcp", "moments/.metadata", "notes.json", STEP_MANIFEST],
            [flip, os.unlink, lambda path: os.truncate(path, 0)],
        ),
        ("moments/.metadata", swap_in_another_save),
    ],
)
def test_damage_to_any_file_falls_back_unless_the_step_was_named(tmp_path, file, damage):
    train(tmp_path, 1, 2)
    damage(tmp_path / "step-2" / file)
    names = os.path.basename(file) if (file, damage) != (STEP_MANIFEST, os.unlink) else "missing"
    with pytest.raises(DamagedCheckpointError, match=f"{names}.*by name"):
        restart(tmp_path, 2)
    with pytest.raises(DamagedCheckpointError, match="Fallback is off"):
        restart(tmp_path, fallback=False)
    assert restart(tmp_path) == (1, 1)
    train(tmp_path, 2, keep=1)
    assert restart(tmp_path, 2) == (2, 2) and steps_in(tmp_path) == ["step-2", "step-2-v2"]


def test_a_rollback_replaces_the_steps_that_it_saves_again_and_abandons_the_rest(tmp_path):
    train(tmp_path, 1, 2, 3)
    with Run(tmp_path) as run:
        assert resume(run, 1) == (1, 1)
        for version in range(20, 31):
            save(run, 2, version)
    assert steps_in(tmp_path) == ["step-1", "step-2-v12", "step-3"]
    assert restart(tmp_path) == restart(tmp_path, 2) == (2, 30)


@both_ways
def test_a_block_that_raises_commits_nothing_and_keep_removes_what_it_left(tmp_path, asynchronous):
    with Run(tmp_path, keep=2) as run:
        save(run, 1, 1)
        with pytest.raises(KeyError), run.step(2, asynchronous=asynchronous) as step:
            step.save(weights(2), "weights")
            raise KeyError
        assert restart(tmp_path) == (1, 1)
        save(run, 3, 3)
    assert steps_in(tmp_path) == ["step-1", "step-3"]


def full_disk(under):
    def refuse(real, *arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    return faults.intercept("pwrite", refuse, where=lambda path: under in path)


def test_a_step_is_not_committed_if_the_loop_swallows_the_failure_of_one_save(tmp_path):
    with Run(tmp_path) as run, pytest.raises(FastCkptError, match=r"a save in this step failed.*No space"):
        save(run, 1, 1)
        with run.step(2) as step:
            step.save(weights(2), "weights")
            with full_disk("moments"), pytest.raises(FastCkptError, match="No space"):
                step.save(moments(2), "moments")
    assert restart(tmp_path) == (1, 1)


def test_closing_raises_the_failure_of_an_async_step(tmp_path):
    with full_disk("notes.json"), pytest.raises(FastCkptError, match="No space"), Run(tmp_path) as run:
        save(run, 1, 1, asynchronous=True)
    assert restart(tmp_path) == (0, None)


def test_a_directory_of_an_unknown_format_is_reported_and_never_judged_or_deleted(tmp_path, caplog):
    for name in ("step-1", "step-2", "step-9"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "weights.npz").write_bytes(b"theirs")
    train(tmp_path, 2, 3, 4, keep=1)
    assert "step-9 is in a format that we don't know" in caplog.text
    assert steps_in(tmp_path) == ["step-1", "step-2", "step-4", "step-9"] and restart(tmp_path) == (4, 4)
    assert '"damage": "' not in (tmp_path / LINEAGE_FILE).read_text()


def test_a_plain_dcp_directory_is_resumed(tmp_path):
    dcp.save(weights(5), checkpoint_id=tmp_path / "step-5")
    with Run(tmp_path) as run:
        state = weights(0)
        assert run.resume(lambda checkpoint: checkpoint.load(state)) == 5
    torch.testing.assert_close(state, weights(5))


def test_the_stock_backend_still_commits_the_step_as_one(tmp_path):
    train(tmp_path, 1, 2, backend="stock", keep=1)
    assert steps_in(tmp_path) == ["step-2"] and restart(tmp_path) == (2, 2)
    reporter.flush()
    assert {record["backend"] for record in logged(tmp_path, "save")} == {"stock"}


def write_twice(step):
    step.write("a", b"")
    step.save(weights(1), "a")


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda step: None, "nothing was saved"),
        (write_twice, "already has a"),
        (lambda step: step.write("../a", b""), "can't be a name"),
        (lambda step: step.write(STEP_MANIFEST, b""), "can't be a name"),
        (lambda step: step.save(weights(1), ""), "can't be a name"),
        (lambda step: step.write("a", bytes((64 << 20) + 1)), "limit of 64 MiB"),
    ],
)
def test_a_mistake_in_a_step_is_named_and_costs_no_checkpoint(tmp_path, mistake, message):
    with Run(tmp_path, keep=1) as run:
        save(run, 1, 1)
        with pytest.raises((ValueError, FastCkptError), match=message), run.step(2) as step:
            mistake(step)
        with pytest.raises(FastCkptError, match="has ended"):
            step.write("late", b"")
    assert restart(tmp_path) == (1, 1)


def test_asking_for_what_a_step_lacks_is_an_error_and_no_damage(tmp_path):
    train(tmp_path, 1, 2)
    with Run(tmp_path) as run:
        with pytest.raises(
            FastCkptError, match=r"step-2 has no save named 'state', only \['moments', 'weights'"
        ):
            run.resume(lambda checkpoint: checkpoint.load(weights(0)))
        with pytest.raises(FastCkptError, match="step-2 has no file named 'other'"):
            run.resume(lambda checkpoint: checkpoint.read("other"))
        assert resume(run) == (2, 2)
