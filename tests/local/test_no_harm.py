"""A job with the local tier is never worse off than one without it, and neither is any other job."""

import contextlib
import errno
import json
import os
import shutil
import stat
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

from megatron_plugin import DamagedCheckpointError
from megatron_plugin.engine import budget
from megatron_plugin.patching import switch_state
from megatron_plugin.timing.reporter import reporter
from tests.local.test_nodes import alerts, node
from tests.support import faults
from tests.support.nodes import local_steps
from tests.support.ranks import on_ranks
from tests.support.trainer import Trainer


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def start(root, one_rank):
    """Starts a job on one node. `resumed` is the version that it loaded."""
    trainers = []

    def start(run=root / "run", step=None, *, local_dir=root / "a", load=None, **options):
        (root.parent / "log").touch()
        trainer = Trainer(run, local_dir=local_dir, local_interval=1, log_file=root.parent / "log", **options)
        trainers.append(trainer)
        if load:
            real = trainer.run.load_shards
            trainer.run.load_shards = lambda state, path: (load(path), real(state, path))[1]
        trainer.resumed = trainer.resume(step)
        trainer.tier.expect(0)
        return trainer

    yield start
    for trainer in trainers:
        trainer.tier.nodes.close()
        trainer.tier._space.wait()


@pytest.fixture
def said(root):
    return lambda: (reporter.flush(), alerts(root))[1]


@pytest.fixture
def disk(root):
    return root / "a"


@pytest.mark.parametrize(
    "owner",
    [
        lambda token, run, mount, *_: [token, "msc://profile/run", "/"],
        lambda token, run, mount, *_: [token, f"{run}-elsewhere", mount, [0, 0]],
    ],
    ids=["a URL, as an earlier release noted it", "another volume at the same mount point"],
)
def test_a_second_job_leaves_the_steps_of_a_run_that_it_cannot_reach(start, disk, owner):
    start(disk.parent / "first").save_locally(1, 7)
    (file,) = disk.glob("*/owner")
    file.write_text(json.dumps(owner(*json.loads(file.read_text()))))
    start().save(1, 1)
    assert local_steps(disk) == [1]


def test_a_second_job_leaves_the_steps_of_a_run_that_was_rolled_back(start, disk):
    first = start(run := disk.parent / "first")
    for step in (3, 6):
        first.save(step, step)
    start(run, 3).save_locally(4, 40)
    start().save(1, 1)
    assert start(run).resumed == 40


def test_a_job_that_never_trains_voids_no_step_and_one_that_does_is_reported(start, disk, said):
    start().save_locally(1, 7)
    elsewhere = start(local_dir=disk.parent / "b")
    assert start().resumed == 7
    elsewhere.tier.take_over()
    assert start().resumed is None
    assert said()[-1].startswith("Local checkpoints were passed over") and "local step 1" in said()[-1]


def fail_to_load(rank, home, failing):
    trainer = node(rank, home)
    trainer.resume()
    trainer.save(1, 1)
    trainer.save_locally(2, 2)
    restarted = node(rank, home)
    real = restarted.run.load_shards

    def load(state, path):
        loaded = real(state, path)
        assert rank not in failing or "/run/" in path, "the framework's own check"
        return loaded

    restarted.run.load_shards = load
    version = restarted.resume()
    reporter.flush()
    return version


@pytest.mark.parametrize("failing", [[1], [0, 1]], ids=["one rank", "all"])
def test_any_failure_to_load_a_local_step_falls_back_to_shared_storage(disk, failing):
    assert on_ranks(fail_to_load, 2, disk.parent, failing) == [1, 1]
    (alert,) = alerts(disk.parent)
    assert "the framework's own check" in alert


def refuse(path):
    raise KeyError("a key")


def test_a_local_step_that_cannot_be_loaded_does_not_fail_every_requeue(start, said):
    start().save_locally(1, 7)
    for _ in range(2):
        with pytest.raises(DamagedCheckpointError, match="nothing else to resume from"):
            start(load=refuse)
    assert start(load=refuse).resumed is None and "failed to load in 2 jobs" in said()[-1]


def test_a_job_that_can_load_nothing_costs_no_local_step(start):
    (first := start()).save(1, 1)
    first.save_locally(2, 7)
    for _ in range(2):
        with pytest.raises(KeyError):
            start(load=refuse)
    assert start().resumed == 7


def test_a_token_that_cannot_be_read_stops_no_resume(start, said):
    (first := start()).save(1, 1)
    first.save_locally(2, 7)
    with faults.failing("stat", errno.EIO, where=lambda path: path.endswith("local_token")):
        assert start().resumed == 1
    assert "EIO" in said()[-1]


@pytest.fixture
def ram_disk():
    with tempfile.TemporaryDirectory(dir="/dev/shm", ignore_cleanup_errors=True) as path:
        yield Path(path)


def test_a_ram_disk_that_the_memory_limit_cannot_hold_turns_the_tier_off(ram_disk, start, said):
    with mock.patch.object(budget, "_cgroup_free_memory", lambda: [64 << 20]):
        trainer = start(local_dir=ram_disk)
        limit = trainer.checkpointer.resources.staging_limit
        trainer.tier.expect(30 << 20)
    trainer.save_locally(1, 1)
    assert not local_steps(ram_disk) and trainer.checkpointer.resources.staging_limit == limit
    (alert,) = said()
    assert "of memory to spare" in alert and "makes no local checkpoints" in alert


def test_a_save_to_a_ram_disk_is_left_out_while_memory_is_short(ram_disk, start, said):
    (trainer := start(local_dir=ram_disk)).save_locally(1, 1)
    with mock.patch.object(budget, "_cgroup_free_memory", lambda: [1 << 10]):
        trainer.save_locally(2, 2)
    assert local_steps(ram_disk) == [1] and "of memory to spare" in said()[0]
    trainer.save_locally(3, 3)
    assert local_steps(ram_disk) == [3]


def test_a_directory_that_is_emptied_under_the_job_is_made_as_at_start_up(start, disk):
    (trainer := start()).save_locally(1, 1)
    trainer.tier._space.wait()
    (own,) = disk.iterdir()
    before = {path.name: path.read_bytes() for path in own.iterdir() if path.is_file()}
    shutil.rmtree(own)
    trainer.save_locally(2, 2)
    assert stat.S_IMODE(own.stat().st_mode) == 0o700 and "owner" in before
    assert {path.name: path.read_bytes() for path in own.iterdir() if path.is_file()} == before
    assert start().resumed == 2


@pytest.mark.parametrize("passed", [False, True], ids=["none was made", "a shared save has passed it"])
def test_a_new_node_gives_no_alert_if_no_local_step_is_lost(start, disk, said, passed):
    trainer = start()
    if passed:
        trainer.save_locally(1, 1)
    trainer.save(2, 2)
    assert start(local_dir=disk.parent / "b").resumed == 2 and not said()
    trainer.save_locally(3, 3)
    assert start(local_dir=disk.parent / "b").resumed == 2 and "are missing" in said()[0]


def resume_with_a_full_disk(rank, home, lost, calls):
    trainer = node(rank, home)
    trainer.resume()
    trainer.save_locally(2, 2)
    trainer.tier._space.wait()
    dist.barrier()
    if rank == 1:
        for path in home.glob(lost):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    else:  # so that the full node's own files are needed, if it has any
        for path in home.glob("a/*/*/__1_*") if "metadata" in lost else ():
            path.unlink()
    with contextlib.ExitStack() as full:
        for call in calls:
            full.enter_context(faults.failing(call, errno.ENOSPC, where=lambda p: p.startswith(f"{home}/b")))
        return node(rank, home).resume()


@pytest.mark.parametrize(
    ("lost", "calls"),
    [("b", ["pwrite"]), ("b", ["pwrite", "mkdir"]), ("b/*/*/.metadata", ["pwrite"])],
    ids=["new", "new, with no room for a directory", "with data files"],
)
def test_a_node_with_a_full_disk_resumes_from_the_others(disk, lost, calls):
    assert on_ranks(resume_with_a_full_disk, 2, disk.parent, lost, calls) == [2, 2]


def test_a_step_that_a_shared_save_has_passed_makes_room_for_the_next(start, disk):
    (trainer := start()).save_locally(1, 1)
    trainer.save(2, 2)
    with faults.failing("pwrite", errno.ENOSPC, where=lambda _: len(list(disk.glob("*/*iter_*"))) > 1):
        trainer.save_locally(3, 3)
    assert start().resumed == 3


def resume_beside_an_older_save_of_the_step(rank, home):
    for version in (1, 2):
        trainer = node(rank, home)
        trainer.save_locally(1, version)
        trainer.tier._space.wait()
        if rank == 1 and version == 1:
            shutil.copytree(home / "b", home / "away")
    if rank == 1:  # the node that was away comes back, with files of the same names
        (old,), (new,) = home.glob("away/*/iter_*"), home.glob("b/*/iter_*")
        for was, now in zip(sorted(old.glob("*.distcp")), sorted(new.glob("*.distcp")), strict=True):
            os.replace(was, old / now.name)
        shutil.rmtree(new)
        os.rename(old, new)
    return node(rank, home).resume()


def test_files_of_another_save_of_the_same_step_are_never_mixed_in(disk):
    assert on_ranks(resume_beside_an_older_save_of_the_step, 2, disk.parent) == [2, 2]


def share_a_directory_under_the_switch(rank, home):
    switch_state.on = True
    (home / "ab"[rank]).symlink_to(home)
    trainer = node(rank, home)
    trainer.save(1, 1)
    return trainer.tier, trainer.resume()


def test_under_the_switch_a_directory_that_nodes_share_turns_the_tier_off(disk):
    assert on_ranks(share_a_directory_under_the_switch, 2, disk.parent) == [(None, 1)] * 2
