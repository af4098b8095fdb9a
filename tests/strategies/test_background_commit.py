"""An async save's commit runs beside training, in our queue and in a stock one."""

import contextlib
import errno
import os
import signal
import threading
import time

import pytest
import torch.distributed as dist

from megatron_plugin import async_save_and_time, save_and_time
from megatron_plugin.errors import SaveError
from megatron_plugin.format.lineage import LINEAGE_FILE
from megatron_plugin.mcore import compat
from megatron_plugin.mcore.run import MegatronRun
from megatron_plugin.run.directory import RunOptions
from megatron_plugin.runs.namings import NemoNaming
from megatron_plugin.timing.clock import Clock
from tests.support import faults
from tests.support.held_storage import HeldStorage
from tests.support.ranks import on_ranks
from tests.support.sharded import load_like, model, small_blocks, split, without_gpu
from tests.support.tensors import assert_same_bits


def assert_holds(directory, version):
    assert_same_bits(load_like(model(version), directory), model(version))


def is_metadata(path):
    return ".metadata" in path


def start(strategy, version, directory):
    return async_save_and_time(split(model(version)), directory, step=version, strategy=strategy)


def no_poll_waits_in_a_run_without_trackers(root):
    """As under NeMo 2: the step's second save links to the first one's files."""
    options, seen = RunOptions(root, NemoNaming("")), []
    run = MegatronRun(lambda: options, Clock(small_blocks().config), repeats_steps=True)
    with HeldStorage().installed() as storage:
        for name in ("step=1", "step=1-last"):
            path = root / name / "weights"
            with run.step(1, str(path.parent)) as step:
                request = run.save_shards(split(model(1)), path, async_sharded_save=True)
                step.finish_with(request)
            request.add_finalize_fn(
                lambda path=path: seen.append(((path / ".metadata").exists(), threading.current_thread()))
            )
            run.queue.schedule_async_request(request)
            if not storage.is_on:
                request.finalize_fns[0].poll(blocking=True)
                storage.is_on = True
        storage.poll_while(run.queue.get_num_unfinalized_calls, run.queue.maybe_finalize_async_calls)
    assert seen == [(True, threading.current_thread())] * 2
    assert "step=1-last" in (root / LINEAGE_FILE).read_text()
    assert all((path / name).stat().st_nlink == 2 for name in faults.data_files(path))
    assert_holds(path, 1)


def a_commit_that_fails_between_polls_raises_at_the_next_save(root):
    strategy = small_blocks()
    with faults.failing("replace", errno.EIO, where=is_metadata):
        request = strategy.async_save(split(model(1)), root / "failed")
        (save,) = request.finalize_fns
        save.poll(blocking=True)
        with pytest.raises(SaveError, match=r"saving .*failed failed on rank 0 .*EIO"):
            save.advance(blocking=False)
            while not (dist.get_rank() or save.local_error):
                time.sleep(0.01)
            strategy.async_save(split(model(2)), root / "next")
    assert os.listdir(root / "failed") == []


def a_third_pending_step_makes_a_poll_wait_for_the_oldest(root):
    strategy, gate = small_blocks(), threading.Event()
    with faults.intercept("replace", lambda real, *paths: gate.wait(30) and real(*paths), where=is_metadata):
        first, *later = [start(strategy, step, root / str(step)) for step in (1, 2, 3)]
        strategy._checkpointer.in_flight[0].poll(blocking=True)
        threading.Timer(0.3, gate.set).start()
        assert first.poll()
        later[-1].wait()


def no_poll_of_a_stock_queue_waits(root):
    queue = compat.stock_queue()
    with without_gpu(), HeldStorage().installed() as storage:
        storage.is_on = True
        request = small_blocks()._checkpointer.save(split(model(1)), root, async_sharded_save=True)
        queue.schedule_async_request(request)
        storage.poll_while(queue.get_num_unfinalized_calls, queue.maybe_finalize_async_calls)
    assert_holds(root, 1)


def a_stock_queue_commits_nothing_after_a_failed_write(root):
    strategy, queue = small_blocks(), compat.stock_queue()
    save_and_time(split(model(1)), root, step=1, strategy=strategy)
    before = set(os.listdir(root))
    dist.barrier()
    failure = faults.failing("fsync", errno.EIO) if dist.get_rank() else contextlib.nullcontext()
    with without_gpu(), failure, pytest.raises(SaveError, match=r"rank 1 .*EIO"):
        queue.schedule_async_request(strategy.async_save(split(model(2)), root))
        queue.maybe_finalize_async_calls(blocking=True)
    dist.barrier()
    assert set(os.listdir(root)) == before
    assert_holds(root, 1)


def an_interrupt_of_the_finalizer_keeps_what_was_committed_ahead(root):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    strategy = small_blocks()
    save_and_time(split(model(1)), root, step=1, strategy=strategy)
    request = strategy._checkpointer.save(split(model(2)), root, async_sharded_save=True).freeze()
    request.async_fn(*request.async_fn_args)
    dist.barrier()
    (save,) = request.finalize_fns
    if dist.get_rank():
        save._jobs[0].wait = lambda seconds: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt if dist.get_rank() else SaveError):
        save()
    dist.barrier()
    assert_holds(root, 2)


def run_each(rank, root, scenarios):
    for scenario in scenarios:
        scenario(root / scenario.__name__)
        dist.barrier()


def test_in_our_queue(tmp_path):
    scenarios = [
        no_poll_waits_in_a_run_without_trackers,
        a_commit_that_fails_between_polls_raises_at_the_next_save,
        a_third_pending_step_makes_a_poll_wait_for_the_oldest,
    ]
    on_ranks(run_each, 2, tmp_path, scenarios)


def test_in_a_stock_queue(tmp_path):
    scenarios = [an_interrupt_of_the_finalizer_keeps_what_was_committed_ahead]
    if compat.stock_queue():  # From megatron-core 0.20, only NVRx has one.
        scenarios += [no_poll_of_a_stock_queue_waits, a_stock_queue_commits_nothing_after_a_failed_write]
    on_ranks(run_each, 2, tmp_path, scenarios)
