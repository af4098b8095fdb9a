"""Async saves on real ranks."""

import collections
import contextlib
import errno
import multiprocessing
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing

from megatron_plugin import async_save_and_time, save_and_time
from megatron_plugin.errors import SaveError
from megatron_plugin.mcore import compat
from megatron_plugin.mcore.queue import SaveQueue
from tests.support import faults
from tests.support.ranks import on_ranks
from tests.support.sharded import load, load_like, model, per_rank, small_blocks, split, whole, without_gpu
from tests.support.tensors import assert_same_bits


@contextlib.contextmanager
def held_writes(held=True):
    """Writes wait until the yielded event is set."""
    gate = threading.Event()
    with faults.before_writes(gate.wait) if held else contextlib.nullcontext():
        yield gate


def is_committed(directory):
    return (directory / ".metadata").exists()


def mutate_after_the_call(rank, directory):
    state, numbers, strategy = model(1) | {"adam step": torch.ones(2, 2)}, [rank], small_blocks()
    expected, common = {key: tensor.clone() for key, tensor in state.items()}, {"lr": [0.1]}
    with held_writes() as gate:
        sharded = {**split(state), "o": per_rank("o", numbers), "common": common}
        pending = async_save_and_time(sharded, directory, step=1, strategy=strategy)
        torch._foreach_zero_(list(state.values()))
        numbers.append("late")
        common["lr"][0] = 9
        assert pending.poll() is None and not is_committed(directory)
        gate.set()
        record = pending.wait()
    assert pending.poll() is record and record.asynchronous
    assert_same_bits(load_like(expected, directory), expected)
    assert load({"o": per_rank("o", None)}, directory) == {"o": [rank], "common": {"lr": [0.1]}}


def test_the_values_at_the_call_are_saved_and_poll_never_waits(tmp_path):
    on_ranks(mutate_after_the_call, 2, tmp_path)


def hang(rank, directory, asynchronous):
    strategy = small_blocks(timeout=3)
    dist.barrier()
    with held_writes(rank == 1), pytest.raises(SaveError, match=r"rank 1 \(.*no progress.*\.distcp"):
        if asynchronous:
            async_save_and_time(split(model(1)), directory / "1", step=1, strategy=strategy).wait()
        else:
            save_and_time(split(model(1, rows=9000)), directory / "1", step=1, strategy=strategy)
    assert not is_committed(directory / "1")
    save_and_time(split(model(2)), directory / "2", step=2, strategy=strategy)
    assert_same_bits(load_like(model(2), directory / "2"), model(2))


@pytest.mark.parametrize("asynchronous", [True, False])
def test_a_write_hangs(tmp_path, asynchronous):
    on_ranks(hang, 2, tmp_path, asynchronous)


def die(rank, directory):
    with held_writes(rank == 1):
        pending = async_save_and_time(split(model(1)), directory, step=1, strategy=small_blocks(timeout=5))
        dist.barrier()
        if rank == 1:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(SaveError, match=r"no answer from .*rank 1"):
        pending.wait()
    assert not is_committed(directory)


def test_a_rank_dies(tmp_path):
    on_ranks(die, 3, tmp_path, dying=[1])


def crawl(rank, directory):
    strategy = small_blocks(timeout=2, writers=1)
    dist.barrier()
    with faults.before_writes(lambda: time.sleep(0.25 * rank)):
        return save_and_time(split(model(1, rows=4800)), directory, step=1, strategy=strategy)


def test_a_slow_save_that_moves_outlasts_the_timeout(tmp_path):
    assert on_ranks(crawl, 2, tmp_path)[0].write_s > 4


def back_to_back(rank, directory):
    rng, strategy, pending, commits = random.Random(rank), small_blocks(), [], []
    committing = faults.intercept(
        "replace", lambda real, *paths: (commits.append(paths[1]), real(*paths)), where=bool
    )
    with committing, faults.before_writes(lambda: time.sleep(rng.random() * 0.05 * rank)):
        for step in range(12):
            pending.append(
                async_save_and_time(split(model(step)), directory / str(step), step=step, strategy=strategy)
            )
            time.sleep(rng.random() * 0.02)
            dist.all_reduce(total := torch.ones(3))
            assert total.eq(3).all()
            pending[step // 2].poll()
        records = [save.wait() for save in reversed(pending)]
    assert [record.step for record in records] == list(reversed(range(12)))
    for step in range(12):
        assert_same_bits(load_like(model(step), directory / str(step)), model(step))
    return [int(path.split("/")[-2]) for path in commits if path.endswith("/.metadata")]


def test_saves_back_to_back_commit_in_order(tmp_path):
    assert on_ranks(back_to_back, 3, tmp_path)[0] == list(range(12))


def same_directory(rank, directory):
    strategy = small_blocks()
    pending = [
        async_save_and_time(split(model(step)), directory, step=step, strategy=strategy) for step in range(3)
    ]
    assert [save.wait().step for save in pending] == [0, 1, 2]
    assert_same_bits(load_like(model(2), directory), model(2))


def test_saves_in_flight_to_one_directory(tmp_path):
    on_ranks(same_directory, 2, tmp_path)


def close_with_a_save_in_flight(rank, directory):
    strategy = small_blocks()
    with faults.before_writes(lambda: time.sleep(0.1)):
        async_save_and_time(split(model(1)), directory / "kept", step=1, strategy=strategy)
        strategy.close()
        assert_same_bits(load_like(model(1), directory / "kept"), model(1))
        cancelled = async_save_and_time(split(model(1)), directory / "cancelled", step=2, strategy=strategy)
        strategy.close(abort=True)
    dist.barrier()
    assert strategy._checkpointer.plans == [] and os.listdir(directory / "cancelled") == []
    with pytest.raises(SaveError, match="cancelled"):
        cancelled.wait()


def test_close_finishes_a_save_and_abort_cancels_it(tmp_path):
    on_ranks(close_with_a_save_in_flight, 2, tmp_path)


def fail_unnoticed(rank, directory):
    strategy = small_blocks()
    for entry in (lambda *a: async_save_and_time(*a, step=1, strategy=strategy), strategy.async_save):
        with faults.failing("fsync", errno.EIO) if rank else contextlib.nullcontext(), held_writes() as gate:
            entry(split(model(1)), directory / "failed")
            gate.set()
            while rank and not strategy._checkpointer.in_flight[0].local_error:
                time.sleep(0.01)
        dist.barrier()
        with pytest.raises(SaveError, match=r"saving .*failed failed on rank 1 .*EIO"):
            entry(split(model(2)), directory / "next")
        assert not is_committed(directory / "failed")


def test_the_next_call_raises_after_a_failure(tmp_path):
    on_ranks(fail_unnoticed, 2, tmp_path)


def test_a_save_that_is_never_awaited_is_named_at_exit(tmp_path):
    script = """if True:
        import sys, torch.distributed as dist, megatron_plugin
        from tests.support.sharded import model, whole
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        megatron_plugin.async_save_and_time(whole(model(1)), sys.argv[1], step=1)
    """
    result = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True
    )
    assert f"the checkpoint {tmp_path} is not usable" in result.stderr and not is_committed(tmp_path)


def fork_during_the_write(rank, directory):
    with held_writes() as gate:
        pending = async_save_and_time(split(model(1, 4800)), directory, step=1, strategy=small_blocks())
        context = multiprocessing.get_context("fork")
        loader = torch.utils.data.DataLoader(
            range(40), batch_size=4, num_workers=2, multiprocessing_context=context
        )
        batches = iter(loader)
        gate.set()
        assert sum(batch.sum() for batch in batches) == 780
        pending.wait()
    assert_same_bits(load_like(model(1, 4800), directory), model(1, 4800))


def test_data_loader_workers_fork_during_a_save(tmp_path):
    on_ranks(fork_during_the_write, 2, tmp_path)


def one_slow_rank(rank, directory):
    strategy = small_blocks()
    save_and_time(split(model(1)), directory / "0", step=0, strategy=strategy)
    with faults.before_writes(lambda: time.sleep(2.0 * (rank == 1))):
        return async_save_and_time(split(model(1)), directory / "1", step=1, strategy=strategy).wait()


def test_the_record_names_the_slow_rank(tmp_path):
    for record in on_ranks(one_slow_rank, 3, tmp_path):
        assert (record.slowest_rank, record.slowest_host) == (
            1,
            os.uname().nodename,
        ) and record.rank_skew > 1.5


def memory_and_waiting(_, directory):
    state, strategy = model(1, rows=4800), small_blocks()
    strategy.prepare(whole(state))
    prepared = strategy._checkpointer.resources.pool.first(len(strategy._checkpointer.resources.pool))
    with held_writes() as gate:
        first = async_save_and_time(whole(state), directory / "1", step=1, strategy=strategy)
        later = whole(model(2, rows=4800))
        threading.Timer(1.5, gate.set).start()
        second = async_save_and_time(later, directory / "2", step=2, strategy=strategy)
    assert first.wait().durable_s >= 1.0 and second.wait().blocked_s >= second.wait().wait_s > 0.3
    assert_same_bits(load_like(state, directory / "1"), state)
    assert (
        len(strategy._checkpointer.resources.pool) == len(prepared)
        and strategy._checkpointer.resources.pool.first(len(prepared)) == prepared
    )
    strategy.release()
    assert len(strategy._checkpointer.resources.pool) == 0

    thrifty = small_blocks(keep_staging=False)
    async_save_and_time(whole(state), directory / "3", step=3, strategy=thrifty).wait()
    assert len(thrifty._checkpointer.resources.pool) == 0


def test_snapshot_memory_is_prepared_reused_waited_for_and_released(tmp_path):
    on_ranks(memory_and_waiting, 1, tmp_path)


def count_collectives(rank, directory):
    counts = []
    for shards in (3, 300):
        strategy = compat.FullyParallelSaveStrategyWrapper(small_blocks())
        state = {f"t{index}": torch.ones(4) for index in range(shards)}
        save_and_time(whole(state), directory / "first", step=0, strategy=strategy)
        for save in (save_and_time, lambda *a, **k: async_save_and_time(*a, **k).wait()):
            with (
                torch.profiler.profile(record_shapes=True) as profile,
                mock.patch.object(pickle, "dumps", None),
            ):
                save(whole(state), directory / "later", step=1, strategy=strategy)
            calls = [event for event in profile.events() if event.name.startswith("gloo:")]
            counts.append(collections.Counter((event.name, str(event.input_shapes)) for event in calls))
    assert counts[:2] == counts[2:]
    return [{name: count for (name, _), count in counter.items()} for counter in counts[:2]]


def test_a_kept_plan_costs_a_fixed_few_collectives_and_pickles_no_plan(tmp_path):
    sync, asynchronous = on_ranks(count_collectives, 2, tmp_path)[0]
    assert sync == {"gloo:all_reduce": 3, "gloo:all_gather": 1}
    assert asynchronous == {"gloo:all_reduce": 5, "gloo:all_gather": 1}


def stock_queue_class(home):
    return __import__(home, fromlist=["AsyncCallsQueue"]).AsyncCallsQueue


def in_a_stock_queue(rank, directory, home, persistent):
    strategy, finalized = small_blocks(), []
    with without_gpu():
        queue = stock_queue_class(home)(persistent=persistent) if home else None
        for step in range(2):
            os.makedirs(directory / str(step), exist_ok=True)
            request = dist_checkpointing.save(
                split(model(step)), str(directory / str(step)), strategy, async_sharded_save=True
            )
            request.add_finalize_fn(lambda step=step: finalized.append(is_committed(directory / str(step))))
            queue.schedule_async_request(request) if queue else request.execute_sync()
        if queue:
            queue.maybe_finalize_async_calls(blocking=True)
    assert finalized == [True, True]
    for step in range(2):
        assert_same_bits(load_like(model(step), directory / str(step)), model(step))


def theirs_in_our_queue(rank, directory):
    queue, order = SaveQueue(), []
    with without_gpu():
        if compat.VERSION >= (0, 20):  # no stock async save without NVRx, and its own needs a GPU
            theirs = compat.Request(torch.save, (model(1), directory / f"theirs{rank}"), [])
        else:
            stock = compat.StockSaveStrategy("torch_dist", 1)
            options = {"async_sharded_save": True, **compat.stock_async_options()}
            # Replicated, so that rank 1 has nothing to write.
            theirs = dist_checkpointing.save(whole(model(1)), str(directory), stock, **options)
        ours = small_blocks().async_save(split(model(2)), directory / "ours")
        for name, request in (("theirs", theirs), ("ours", ours)):
            request.add_finalize_fn(lambda name=name: order.append(name))
            queue.schedule_async_request(request)
        while queue.get_num_unfinalized_calls():
            queue.maybe_finalize_async_calls()
    assert order == ["theirs", "ours"] and is_committed(directory / "ours")
    found = (
        torch.load(directory / f"theirs{rank}")
        if compat.VERSION >= (0, 20)
        else load_like(model(1), directory)
    )
    assert_same_bits(found, model(1))


def test_our_request_in_megatrons_queue(tmp_path):
    home = "megatron.core.dist_checkpointing.strategies.async_utils" if compat.VERSION < (0, 20) else None
    on_ranks(in_a_stock_queue, 2, tmp_path, home, False)


def test_a_stock_request_in_our_queue(tmp_path):
    on_ranks(theirs_in_our_queue, 2, tmp_path)


@pytest.mark.nvrx
def test_with_nvrxs_queue(tmp_path):
    on_ranks(in_a_stock_queue, 2, tmp_path, "nvidia_resiliency_ext.checkpointing.async_ckpt.core", False)
    on_ranks(theirs_in_our_queue, 2, tmp_path)
