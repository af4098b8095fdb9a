"""Exceptions and signal handlers that cut into a save, and threads that save at once."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from megatron_plugin import async_save_and_time, install, save_and_time
from megatron_plugin.errors import SaveError
from tests.support import faults, interrupts
from tests.support.ranks import Ranks, on_ranks
from tests.support.sharded import load_like, model, small_blocks, split
from tests.support.tensors import assert_same_bits, blank_like


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("front", interrupts.FRONTS)
def test_after_an_interrupt_at_any_line_a_checkpoint_loads_and_the_next_save_works(tmp_path, front):
    with Ranks(interrupts.sweep, 1, front, tmp_path) as ranks:
        (raised,) = ranks.results(seconds=3600)
    print(f"{raised} interrupts")
    assert raised >= interrupts.SAMPLE


def once(action):
    first = threading.Lock()
    return lambda *_: first.acquire(blocking=False) and action()


def interrupt_all_ranks(rank, directory, moment):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    strategy, pids = small_blocks(timeout=20), [None, None]
    dist.all_gather_object(pids, os.getpid())
    save_and_time(split(model(1)), directory, step=1, strategy=strategy)
    press = once(lambda: ([os.kill(pid, signal.SIGINT) for pid in pids], time.sleep(0.5)))

    def press_first(real, *arguments):
        time.sleep(0.3)  # By now the other rank waits in a collective.
        rank or press()
        return real(*arguments)

    where = (lambda path: ".metadata" in path) if moment == "replace" else (lambda path: "distcp" in path)
    with faults.intercept(moment, press_first, where=where), pytest.raises(KeyboardInterrupt):
        save_and_time(split(model(2)), directory, step=2, strategy=strategy)
    expected = model(2 if moment == "replace" else 1)
    assert_same_bits(load_like(expected, directory), expected)
    save_and_time(split(model(3)), directory, step=3, strategy=strategy)
    assert_same_bits(load_like(model(3), directory), model(3))


@pytest.mark.parametrize("moment", ["pwrite", "replace"], ids=["writing", "committing"])
def test_ranks_that_all_get_ctrl_c_stay_in_step_and_save_again(tmp_path, moment):
    on_ranks(interrupt_all_ranks, 2, tmp_path, moment)
    assert len(faults.data_files(tmp_path)) == 2


def leave_before_the_commit(rank, directory):
    strategy = small_blocks(timeout=2)
    save_and_time(split(model(1)), directory, step=1, strategy=strategy)
    async_save_and_time(split(model(2)), directory, step=2, strategy=strategy)
    (save,) = strategy._checkpointer.in_flight
    save.poll(blocking=True)
    if rank:
        save.abort(KeyboardInterrupt())
    else:
        with pytest.raises(SaveError, match="rank 1"):
            save.commit()


def test_a_rank_that_leaves_after_its_writes_keeps_the_files_that_are_being_committed(tmp_path):
    on_ranks(leave_before_the_commit, 2, tmp_path)
    on_ranks(assert_holds, 1, tmp_path, 2)


def assert_holds(rank, directory, version):
    assert_same_bits(load_like(model(version), directory), model(version))


def dcp_version(path):
    loaded = {**blank_like(model(0, 2400)), "version": None}
    getattr(dcp.load, "stock_function", dcp.load)(loaded, checkpoint_id=path)
    version = loaded.pop("version")
    assert_same_bits(loaded, model(version, 2400))
    return version


def dcp_save(version, path):
    dcp.save({**model(version, 2400), "version": version}, checkpoint_id=path, no_dist=True)


def save_from_a_handler(rank, root, ours, target):
    os.environ.update(FAST_CKPT_TIMEOUT="10", FAST_CKPT_BLOCK_SIZE="64KiB")
    if ours:
        install()
    dcp_save(1, root / "last")
    signal.signal(signal.SIGUSR1, lambda *_: (dcp_save(3, root / target), target == "last" and sys.exit()))
    send = once(lambda: signal.raise_signal(signal.SIGUSR1))

    def in_the_copy(frame, *_):
        if frame.f_code.co_name in ("_fill", "_write_item"):
            send()

    sys.setprofile(in_the_copy)
    try:
        dcp_save(2, root / "last")
    except (SystemExit, dcp.CheckpointException):
        assert target == "last"
    finally:
        sys.setprofile(None)
    assert (dcp_version(root / "last"), dcp_version(root / target)) == (3 if target == "last" else 2, 3)
    assert bool(faults.ranks_with_our_files(root / target)) == ours


@pytest.mark.parametrize(("ours", "target"), [(False, "other"), (True, "other"), (True, "last")])
def test_a_signal_handler_saves_in_the_middle_of_another_save(tmp_path, ours, target):
    on_ranks(save_from_a_handler, 1, tmp_path, ours, target)


def save_from_a_handler_on_ranks(rank, root):
    strategy, refusals = small_blocks(timeout=10), []

    def save_again():
        with pytest.raises(SaveError, match="signal handler") as refusal:
            save_and_time(split(model(2)), root / "inner", step=2, strategy=strategy)
        refusals.append(refusal)

    send = once(save_again)
    sys.setprofile(lambda frame, *_: frame.f_code.co_name == "_fill" and send())
    save_and_time(split(model(1)), root / "outer", step=1, strategy=strategy)
    sys.setprofile(None)
    assert refusals
    assert_holds(rank, root / "outer", 1)


def test_with_several_ranks_a_handlers_save_is_refused_at_once_and_the_other_goes_on(tmp_path):
    on_ranks(save_from_a_handler_on_ranks, 2, tmp_path)


def save_from_threads(rank, directory):
    install()

    def save(version):
        state = {**model(version, 2400), "version": version}
        if version % 2:
            dcp.async_save(state, checkpoint_id=directory).result()
        else:
            dcp.save(state, checkpoint_id=directory)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(save, range(18)))
    assert dcp_version(directory) in range(18)
    faults.assert_our_writer_ran(directory)


def test_threads_that_save_one_directory_take_turns(tmp_path):
    on_ranks(save_from_threads, 1, tmp_path)


def make_the_world_again(rank, root):
    pending = async_save_and_time(split(model(1)), root / "ours", step=1, strategy=small_blocks())
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.FileStore(str(root / "store"), 2), rank=rank, world_size=2)
    assert pending.wait().ranks == 2
    assert_holds(rank, root / "ours", 1)


def test_an_async_save_commits_after_the_world_is_made_again(tmp_path):
    on_ranks(make_the_world_again, 2, tmp_path)
