"""Sync saves on several real ranks."""

import contextlib
import errno
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor

from megatron_plugin import async_save_and_time, save_and_time
from megatron_plugin.errors import SaveError
from megatron_plugin.mcore.compat import FullyParallelSaveStrategyWrapper
from tests.support import faults
from tests.support.ranks import on_ranks
from tests.support.sharded import load, load_like, model, per_rank, small_blocks, split, whole
from tests.support.tensors import assert_same_bits


def writing_ranks(directory):
    return {int(name.split("_")[2]) for name in faults.data_files(directory)}


def change_structure(rank, directory):
    strategy = FullyParallelSaveStrategyWrapper(small_blocks(), do_cache_distribution=True)
    extras = [{}, {}, {"new": torch.ones(3)}, {"new": torch.ones(4)}, {"new": torch.ones(4).half()}, {}]
    plans = []
    for step, extra in enumerate(extras):
        only_here = {
            key: ShardedTensor.from_rank_offsets(key, tensor) for key, tensor in extra.items() if rank == 1
        }
        save_and_time({**whole(model(step)), **only_here}, directory, step=step, strategy=strategy)
        plans.append(strategy.base_strategy._checkpointer.plans[0])
        assert set(dist_checkpointing.load_tensors_metadata(str(directory))) == {*model(step), *extra}
        assert_same_bits(load_like(model(step) | extra, directory), model(step) | extra)
        assert writing_ranks(directory) == {0, 1}
        dist.barrier()
    assert [a is b for a, b in itertools.pairwise(plans)] == [True, False, False, False, False]


def test_a_change_on_one_rank_replans_everywhere(tmp_path):
    on_ranks(change_structure, 2, tmp_path)


def stale_distribution(rank, directory):
    wrapper = FullyParallelSaveStrategyWrapper(small_blocks(), do_cache_distribution=True)
    dist_checkpointing.save(whole(model(1)), str(directory), wrapper)
    assert writing_ranks(directory) == {0, 1}
    with pytest.raises(SaveError, match="main replica of new"):
        dist_checkpointing.save(whole(model(2) | {"new": torch.ones(2)}), str(directory), wrapper)
    assert_same_bits(load_like(model(1), directory), model(1))


def test_megatrons_stale_distribution_is_an_error_not_a_dropped_shard(tmp_path):
    on_ranks(stale_distribution, 2, tmp_path)


def fail_in_turn(rank, directory):
    strategy = small_blocks()
    metadata = {"where": lambda path: "metadata" in os.path.basename(path)}
    cases = [
        (1, call, code, {})
        for call in ("open", "pwrite", "fsync", "close")
        for code in (errno.ENOSPC, errno.EIO, errno.EDQUOT)
    ]
    cases += [(0, call, errno.EIO, metadata) for call in ("pwrite", "fsync", "replace")]
    cases += [(0, "fsync", errno.EIO, {"where": os.path.isdir})]
    for step, (culprit, call, code, where) in enumerate(cases):
        target = directory / str(step)
        fault = faults.failing(call, code, **where) if rank == culprit else contextlib.nullcontext()
        with fault, pytest.raises(SaveError) as caught:
            if step % 2:
                async_save_and_time(split(model(step)), target, step=step, strategy=strategy).wait()
            else:
                save_and_time(split(model(step)), target, step=step, strategy=strategy)
        message = str(caught.value)
        assert f"rank {culprit} (" in message and errno.errorcode[code] in message and str(target) in message
        dist.barrier()
        assert not (target / ".metadata").exists()
        assert culprit == 0 or os.listdir(target) == []
        dist.barrier()
        save_and_time(split(model(step)), target, step=step, strategy=strategy)
        assert_same_bits(load_like(model(step), target), model(step))
        assert len(faults.data_files(target)) == 2


def test_an_error_on_one_rank_raises_on_all_and_the_next_save_works(tmp_path):
    on_ranks(fail_in_turn, 2, tmp_path)
    log = (tmp_path / "fast_ckpt_log.jsonl").read_text()
    assert log.count('"event": "failure"') == 16


def idle_ranks(rank, directory):
    strategy = small_blocks()
    for step in range(2):
        mine = {key: ShardedTensor.from_rank_offsets(key, t) for key, t in model(step).items() if rank == 1}
        save_and_time(mine, directory / "sync", step=step, strategy=strategy)
        async_save_and_time(mine, directory / "async", step=step, strategy=strategy).wait()
    for name in ("sync", "async"):
        assert_same_bits(load_like(model(1), directory / name), model(1))
        assert [file.stat().st_size for file in (directory / name).glob("__2_*")] == [0]


def test_a_rank_has_nothing_to_write(tmp_path):
    on_ranks(idle_ranks, 3, tmp_path)


def many_ranks(rank, directory):
    strategy = FullyParallelSaveStrategyWrapper(small_blocks())
    for step in range(2):
        state = {**split(model(step)), "rng": per_rank("rng", rank), "step": step}
        record = save_and_time(state, directory, step=step, strategy=strategy)
    loaded = load({**split(model(9), axis=1), "rng": per_rank("rng", None)}, directory)
    assert (loaded.pop("rng"), loaded.pop("step")) == (rank, 1)
    assert_same_bits(loaded, {key: tensor.chunk(8, 1)[rank] for key, tensor in model(1).items()})
    return record


def test_eight_ranks_save_reshard_and_get_one_record(tmp_path):
    records = on_ranks(many_ranks, 8, tmp_path)
    assert len(set(records)) == 1 and records[0].ranks == 8
    assert writing_ranks(tmp_path) == set(range(8))
