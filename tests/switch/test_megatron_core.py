"""`dist_checkpointing.save` and `load` under the switch, called as verl and its like call them."""

import threading

import pytest
import torch.distributed as dist
from megatron.core import dist_checkpointing

from megatron_plugin import DamagedCheckpointError, FastSaveStrategy, install, save_and_time
from megatron_plugin.mcore import compat
from megatron_plugin.timing.reporter import reporter
from tests.support import faults
from tests.support.checkpoints import read_index
from tests.support.ranks import on_ranks
from tests.support.sharded import model, split, whole, without_gpu
from tests.support.tensors import assert_same_bits, blank_like
from tests.switch.test_dcp import log


def stock_strategy(**options):
    return compat.FullyParallelSaveStrategyWrapper(compat.StockSaveStrategy("torch_dist", 1, **options))


def each_way(rank, run):
    install()
    strategies = [None, stock_strategy(), FastSaveStrategy(), stock_strategy(separation_hint="big")]
    for step, strategy in enumerate(strategies):
        (path := run / f"global_step_{step}/actor/dist_ckpt").mkdir(parents=True, exist_ok=True)
        with without_gpu():
            dist_checkpointing.save({**whole(model(step)), "step": step}, str(path), strategy)
            base = compat.StockLoadStrategy()
            wrapper = compat.FullyParallelLoadStrategyWrapper(base)
            for load, given in (
                (compat.stock_load, None),
                (dist_checkpointing.load, None),
                (dist_checkpointing.load, wrapper),
            ):
                loaded = load(split(blank_like(model(0))), str(path), given)
                assert loaded.pop("step") == step and wrapper.base_strategy is base
                assert_same_bits(loaded, {key: shard.data for key, shard in split(model(step)).items()})
    save_and_time(whole(model(9)), run / "direct", step=9)
    reporter.flush()


def test_stock_strategies_get_our_writer_and_each_save_one_record(tmp_path):
    on_ranks(each_way, 2, tmp_path)
    lines = log(tmp_path)
    assert [(line["step"], line["backend"] != "stock") for line in lines] == [
        *[(0, True), (1, True), (2, True), (3, False), (9, True)]
    ]
    faults.assert_our_writer_ran(tmp_path / "global_step_1/actor/dist_ckpt")
    assert len(faults.data_files(tmp_path / "global_step_1/actor/dist_ckpt")) == 2


def in_megatrons_queue(rank, run):
    install()
    go, queue = threading.Event(), compat.stock_queue()
    with without_gpu(), faults.before_writes(lambda: go.wait(60)):
        request = dist_checkpointing.save(
            whole(model(1)), str(run / "iter_0000001"), stock_strategy(), async_sharded_save=True
        )
        queue.schedule_async_request(request)
        for _ in range(20):
            assert not queue.maybe_finalize_async_calls(blocking=False) and not go.wait(0.05)
        go.set()
        while not queue.maybe_finalize_async_calls(blocking=False):
            pass
    reporter.flush()


def test_polling_megatrons_own_queue_never_waits_for_the_write(tmp_path):
    on_ranks(in_megatrons_queue, 2, tmp_path)
    (line,) = log(tmp_path)
    assert line["asynchronous"] and line["blocked_s"] < line["durable_s"] - 0.5


def load_damaged(rank, path):
    install()
    dist_checkpointing.save(whole(model(1)), str(path))
    if rank == 0:  # without validation, one rank may load by itself
        dist_checkpointing.load(whole(model(2)), str(path), validate_access_integrity=False)
        extent = next(iter(read_index(path).tensors["big"].chunks.values())).extent
        faults.flip_bit(path / extent.file, extent.offset + extent.length // 2)
    dist.barrier()
    with pytest.raises(DamagedCheckpointError, match="big"):
        dist_checkpointing.load(whole(model(2)), str(path))
    with pytest.raises(compat.CheckpointingException, match="does not exist"):
        dist_checkpointing.load(whole(model(2)), str(path / "nothing"))


def test_a_load_is_verified_and_keeps_megatrons_errors(tmp_path):
    on_ranks(load_damaged, 2, tmp_path / "d")
