"""A save that repeats another shares its data files, and any other does not. Stock is the oracle."""

import errno
import os
import shutil
import threading
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from megatron_plugin import FastCkptConfig
from megatron_plugin.engine import snapshot, workers, write_job
from megatron_plugin.errors import SaveError
from megatron_plugin.mcore.checkpointer import MegatronCheckpointer
from megatron_plugin.saving.repeats import DuplicateSaves
from tests.support import faults
from tests.support.ranks import on_ranks
from tests.support.sharded import load, load_like, model, per_rank, split, stock_save
from tests.support.tensors import assert_same_bits


class Job:
    def __init__(self, asynchronous, **settings):
        self.asynchronous = asynchronous
        self.saver = MegatronCheckpointer(FastCkptConfig(block_size="64KiB", files_per_rank=2, **settings))
        self.saver.repeats = DuplicateSaves(self.saver.resources)

    def start(self, state, directory, note="a"):
        sharded = split(state) | {"note": per_rank("note", note)}
        if request := self.saver.save(sharded, directory, async_sharded_save=self.asynchronous):
            self.saver.queue.schedule_async_request(request)

    def save(self, *arguments):
        self.start(*arguments)
        self.saver.poll(blocking=True)


def is_shared(directory):
    faults.assert_our_writer_ran(directory)
    (shared,) = {(directory / name).stat().st_nlink > 1 for name in faults.data_files(directory)}
    return shared


def on_first(action):
    dist.barrier()
    if not dist.get_rank():
        action()
    dist.barrier()


def assert_holds(directory, state):
    assert_same_bits(load_like(state, directory), state)


def only_the_same_bytes_are_shared(rank, root):
    job, state = Job(False), model(1)
    job.save(state, root / "first")
    job.save(state, root / "object", "ab"[rank])
    assert not is_shared(root / "object")
    assert load({"note": per_rank("note", None)}, root / "object") == {"note": "ab"[rank]}

    changed = model(1)
    changed["big"][-1, -1] *= -1  # rank 1's
    others = {"value": changed, "dtype": {key: tensor.view(torch.int32) for key, tensor in state.items()}}
    for name, other in others.items():
        job.save(other, root / name)
        assert not is_shared(root / name)
        assert_holds(root / name, other)

    job.save(model(1), root / "again")  # not the last one saved, as with EMA weights in between
    assert is_shared(root / "again") and is_shared(root / "first")
    on_first(lambda: shutil.rmtree(root / "first"))  # stock saves only into an empty directory
    stock_save(split(model(2)), root / "first")
    assert_holds(root / "again", state)

    job.saver.repeats.forget()
    job.save(state, root / "part")
    job.save({"big": state["big"]}, root / "weights only")
    assert not is_shared(root / "weights only")
    job.save(state, root / "part")  # over the one that it repeats
    assert_holds(root / "part", state)


def a_first_save_that_is_gone_or_cut_is_not_shared(rank, root):
    def cut(directory):
        os.truncate(directory / faults.data_files(directory)[-1], 4096)

    for name, harm in {"gone": shutil.rmtree, "cut": cut}.items():
        job, first = Job(False), root / f"{name} first"
        job.save(model(1), first)
        on_first(lambda: harm(first))  # noqa: B023
        job.save(model(1), root / name)
        assert not is_shared(root / name)
        assert_holds(root / name, model(1))


def a_repeat_does_not_wait_for_the_first_write(rank, root):
    job, state, gate = Job(True), model(1), threading.Event()
    with faults.before_writes(gate.wait):
        job.start(state, root / "held")
        job.start(state, root / "follower")
        torch._foreach_zero_(list(state.values()))
        job.saver.poll()
        assert not list(root.glob("follower/*.distcp")) and not (root / "follower/.metadata").exists()
        dist.barrier()
        gate.set()
        job.saver.poll(blocking=True)
    assert is_shared(root / "follower")
    on_first(lambda: shutil.rmtree(root / "held"))
    assert_holds(root / "follower", model(1))


def a_failure_of_the_first_write_fails_both(rank, root):
    job, gate = Job(True), threading.Event()

    def fail():
        gate.wait()
        if rank:
            raise OSError(errno.EIO, "Input/output error")

    with faults.before_writes(fail):
        job.start(model(1), root / "failing")
        job.start(model(1), root / "dependent")
        gate.set()
        for name in ("failing", "dependent"):
            with pytest.raises(SaveError, match=f"saving .*{name} failed on .*failing"):
                job.saver.poll(blocking=True)
    dist.barrier()
    assert not [*root.glob("failing/*.distcp"), *root.glob("dependent/*.distcp")]
    assert not (root / "dependent/.metadata").exists()
    job.save(model(1), root / "retried")
    assert not is_shared(root / "retried")
    assert_holds(root / "retried", model(1))


def a_small_staging_limit_changes_nothing(rank, root):
    job = Job(True, staging_limit="64KiB", keep_staging=False)
    job.start(model(1, rows=960), root / "small")
    job.save(model(1, rows=960), root / "small again")
    assert is_shared(root / "small again")
    assert_holds(root / "small again", model(1, rows=960))


def links_are_synced_before_the_commit(rank, root):
    job = Job(False)
    job.save(model(1), root / "synced")
    with faults.failing("fsync", errno.EIO) as hits, pytest.raises(SaveError, match="EIO"):
        job.save(model(1), root / "unsynced")
    dist.barrier()
    assert hits and not (root / "unsynced/.metadata").exists()
    assert_holds(root / "synced", model(1))


@pytest.mark.parametrize(
    "scenario",
    [
        only_the_same_bytes_are_shared,
        a_first_save_that_is_gone_or_cut_is_not_shared,
        a_repeat_does_not_wait_for_the_first_write,
        a_failure_of_the_first_write_fails_both,
        a_small_staging_limit_changes_nothing,
        links_are_synced_before_the_commit,
    ],
)
def test_on_two_ranks(tmp_path, scenario):
    on_ranks(scenario, 2, tmp_path)


def test_a_long_wait_for_slots_is_no_hang_while_the_writers_move(tmp_path, one_rank, monkeypatch):
    job, advance, waited = Job(True), snapshot.Snapshot.advance, []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(waited))
    for module in (snapshot, workers, write_job):
        monkeypatch.setattr(module, "time", clock)

    def behind_an_earlier_save(self, seconds):
        if waited:
            return advance(self, seconds)
        waited.append(2 * job.saver.config.timeout)
        writers = job.saver.resources.workers(job.saver.plans[0].context.target.storage)
        while writers.last_progress < self.moved_at + waited[0]:
            writers.submit(tuple).result()

    monkeypatch.setattr(snapshot.Snapshot, "advance", behind_an_earlier_save)
    job.save(model(1), tmp_path / "late")
    assert waited
    assert_holds(tmp_path / "late", model(1))
