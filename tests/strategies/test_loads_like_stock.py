"""Unusual loads end as they do with stock's reader."""

import dataclasses
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing import ShardedTensor

from megatron_plugin import (
    DamagedCheckpointError,
    FastCkptConfig,
    FastLoadStrategy,
    FastReader,
    FastWriter,
)
from megatron_plugin.errors import LoadError
from megatron_plugin.mcore import compat
from tests.strategies.test_loading import extent_of, fast, our_save
from tests.support import faults
from tests.support.ranks import on_ranks
from tests.support.sharded import UNVALIDATED, load, load_like, model, split, stock_save, whole
from tests.support.tensors import assert_same_bits, blank_like

pytestmark = pytest.mark.usefixtures("one_rank")
SMALL_BLOCKS = FastCkptConfig(block_size="64KiB", files_per_rank=2)
SHAPES = {"a": (200, 100), "b": (200, 100), "c": (200, 50), "d": (4, 100), "e": (4, 100), "f": (4, 50)}
KEY_ORDERS = ["abcdef", "fedcba", "daebfc", "cfbead"]


def distinct_values():
    return {key: torch.randn(shape) for key, shape in SHAPES.items()}


def tied(memory, keys):
    """Targets that are the same, lie inside one another, or cross."""
    views = {
        "a": memory[:200],
        "b": memory[:200],
        "c": memory[100:, 25:75],
        "d": memory[198:202],
        "e": memory[198:202],
        "f": memory[200:204, :50],
    }
    return {key: views[key] for key in keys}


class ThroughScratch(dcp.DefaultLoadPlanner):
    """It hides from the reader where a value goes."""

    def resolve_tensor(self, item):
        return torch.empty(item.lengths)

    def commit_tensor(self, item, tensor):
        super().resolve_tensor(item).copy_(tensor)


@pytest.mark.parametrize("planner", [dcp.DefaultLoadPlanner, ThroughScratch])
@pytest.mark.parametrize(
    "writer",
    [lambda path: FastWriter(path, SMALL_BLOCKS), lambda path: dcp.FileSystemWriter(path, True, 0, 3)],
)
def test_the_reader_leaves_stocks_values_in_shared_memory(tmp_path, writer, planner):
    dcp.save(distinct_values(), storage_writer=writer(tmp_path))

    class Reordering(planner):
        def finish_plan(self, plan):
            return dcp.LoadPlan(sorted(plan.items, key=lambda item: keys.index(item.dest_index.fqn)))

    for keys in KEY_ORDERS:
        stocks, ours = torch.zeros(2, 300, 100)
        dcp.load(tied(stocks, keys), storage_reader=dcp.FileSystemReader(tmp_path), planner=Reordering())
        for config in (SMALL_BLOCKS, dataclasses.replace(SMALL_BLOCKS, staging_limit=128 << 10)):
            dcp.load(
                tied(ours.zero_(), keys), storage_reader=FastReader(tmp_path, config), planner=Reordering()
            )
            assert ours.equal(stocks), keys


@pytest.mark.parametrize("save", [our_save, stock_save])
@pytest.mark.parametrize("axis", [0, 1])
def test_the_strategy_leaves_stocks_values_in_shared_memory(tmp_path, save, axis):
    halves = {
        key: [
            ShardedTensor.from_rank_offsets(key, half.contiguous(), (axis, number, 2))
            for number, half in enumerate(tensor.chunk(2, axis))
        ]
        for key, tensor in distinct_values().items()
    }
    save(halves, tmp_path)
    for keys in KEY_ORDERS:
        stocks, ours = torch.zeros(2, 300, 100)
        load(whole(tied(stocks, keys)), tmp_path)
        load(whole(tied(ours, keys)), tmp_path, fast())
        assert ours.equal(stocks), keys


def test_two_shards_of_one_key_in_one_tensor(tmp_path):
    our_save(whole({"w": torch.randn(400, 100)}), tmp_path)
    stocks, ours = torch.zeros(2, 200, 100)
    for memory, strategy in ((stocks, None), (ours, fast())):
        load(
            {"w": [ShardedTensor.from_rank_offsets("w", memory, (0, n, 2)) for n in (1, 0)]},
            tmp_path,
            strategy,
        )
    assert ours.equal(stocks)


def test_columns_of_one_tensor_and_a_key_that_is_wanted_twice_take_one_pass(tmp_path):
    state = {"left": torch.randn(8, 4), "right": torch.randn(8, 4)}
    our_save(whole(state), tmp_path)
    fused = torch.zeros(8, 8)
    wanted = whole({"left": fused[:, :4], "right": fused[:, 4:]})
    wanted["again"] = dataclasses.replace(wanted["left"], replica_id=1)
    strategy = fast()
    with faults.intercept("preadv", lambda real, *given: real(*given)) as reads:
        strategy.load(whole(blank_like(state)), tmp_path)
        usual = len(reads)
        strategy.load(wanted, tmp_path)
    assert len(reads) == 2 * usual and fused.equal(torch.cat(list(state.values()), 1))


@pytest.mark.parametrize("front", ["reader", "strategy"])
def test_threads_load_at_once_beside_a_save(tmp_path, front):
    config = FastCkptConfig(block_size="64KiB", writers=2, timeout=20)
    states = [model(seed, rows=4000) for seed in range(4)]
    strategy, start = FastLoadStrategy(config), threading.Barrier(4)
    for number in range(3):
        our_save(whole(states[number]), tmp_path / str(number))

    def work(number):
        state, directory = states[number], tmp_path / str(number)
        start.wait()
        for _ in range(3):
            loaded = blank_like(state)
            if number == 3:
                dcp.save(state, storage_writer=FastWriter(directory, config), no_dist=True)
            if front == "strategy" and number < 3:
                strategy.load(whole(loaded), directory)
            else:
                dcp.load(loaded, storage_reader=FastReader(directory, config), no_dist=True)
            assert_same_bits(loaded, state)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


class Recording(dcp.DefaultLoadPlanner):
    """It makes new plans, as a planner that filters or balances does, and notes all that it is shown."""

    def set_up_planner(self, state_dict, metadata, is_coordinator):
        self.storage_meta, self.seen = metadata.storage_meta, []
        super().set_up_planner(state_dict, metadata, is_coordinator)

    def create_global_plan(self, plans):
        return [dcp.LoadPlan(plan.items[::-1]) for plan in plans]

    def finish_plan(self, plan):
        return dcp.LoadPlan(plan.items)

    def load_bytes(self, item, value):
        self.seen.append(item.dest_index.fqn)
        super().load_bytes(item, value)

    def commit_tensor(self, item, tensor):
        self.seen.append(item.dest_index.fqn)


def test_a_planner_that_makes_new_plans_sees_what_it_sees_with_stock(tmp_path):
    state = model(1) | {"step": 3}
    dcp.save(state, storage_writer=FastWriter(tmp_path, SMALL_BLOCKS))
    seen = []
    for reader in (dcp.FileSystemReader(tmp_path), FastReader(tmp_path, SMALL_BLOCKS)):
        loaded, planner = model(2) | {"step": 0}, Recording()
        dcp.load(loaded, storage_reader=reader, planner=planner)
        assert loaded.pop("step") == 3
        assert_same_bits(loaded, model(1))
        assert planner.storage_meta.load_id == reader.load_id
        seen.append(
            (planner.seen, dataclasses.replace(planner.storage_meta, load_id=None), reader.checkpoint_id)
        )
    assert seen[0] == seen[1]


class Renaming(dcp.DefaultLoadPlanner):
    """It renames a key in the metadata, and keeps data of its own in the plan."""

    def create_local_plan(self):
        entries = self.metadata.state_dict_metadata
        entries["new"] = entries.pop("big")
        (item,) = super().create_local_plan().items
        old = dataclasses.replace(item.storage_index, fqn="big")
        return dcp.LoadPlan([dataclasses.replace(item, storage_index=old)], storage_data=["mine"])

    def finish_plan(self, plan):
        assert plan.storage_data == ["mine"]
        return plan


@pytest.mark.parametrize("reader", [dcp.FileSystemReader, FastReader])
def test_a_planner_may_change_the_metadata_or_have_a_method_replaced(tmp_path, reader):
    dcp.save(model(1), storage_writer=FastWriter(tmp_path))
    dcp.load(renamed := {"new": torch.zeros(240, 120)}, storage_reader=reader(tmp_path), planner=Renaming())
    assert renamed["new"].equal(model(1)["big"])

    planner = dcp.DefaultLoadPlanner()
    planner.commit_tensor = lambda item, tensor: tensor.neg_()
    dcp.load(negated := model(2), storage_reader=reader(tmp_path), planner=planner)
    assert negated["big"].equal(-model(1)["big"])


@pytest.mark.parametrize("reader", [dcp.FileSystemReader, FastReader])
def test_a_plan_that_reaches_past_a_shard_is_refused(tmp_path, reader):
    class Shifted(dcp.DefaultLoadPlanner):
        def finish_plan(self, plan):
            shifted = {"storage_offsets": torch.Size([6]), "lengths": torch.Size([4])}
            return dcp.LoadPlan([dataclasses.replace(item, **shifted) for item in plan.items])

    dcp.save({"w": torch.ones(8)}, storage_writer=FastWriter(tmp_path))
    with pytest.raises(dcp.CheckpointException):
        dcp.load({"w": torch.zeros(8)}, storage_reader=reader(tmp_path), planner=Shifted())


def load_while_replaced(rank, directory):
    class Replacing(dcp.DefaultLoadPlanner):
        def create_global_plan(self, plans):
            return [dcp.LoadPlan(plan.items) for plan in plans]

    class Late(FastReader):
        def read_metadata(self):
            if rank == 1:
                dist.barrier()
                dcp.save(model(2), storage_writer=FastWriter(directory), no_dist=True)
            metadata = super().read_metadata()
            if rank == 0:
                dist.barrier()
            return metadata

    dcp.save(model(1), storage_writer=FastWriter(directory))
    with pytest.raises(dcp.CheckpointException) as caught:
        dcp.load(model(3) if rank else {}, storage_reader=Late(directory), planner=Replacing())
    cause = caught.value.failures[1][0]
    assert isinstance(cause, LoadError) and "different checkpoints" in str(cause)


def test_ranks_that_see_two_saves_notice_it_also_with_new_plans(tmp_path):
    on_ranks(load_while_replaced, 2, tmp_path)


def lenient_planner():
    """The planner only checks the keys that are there, and allows a partial load."""
    planner = compat.stock.MCoreLoadPlanner
    create_local_plan = planner.create_local_plan

    def skipping(self):
        present = self.metadata.state_dict_metadata
        self.shapes_validation_sharded_tensors = [
            shard for shard in self.shapes_validation_sharded_tensors if shard.key in present
        ]
        self.allow_partial_load = True
        return create_local_plan(self)

    return mock.patch.object(planner, "create_local_plan", skipping)


def lenient_strategy(decorate=lambda original: lambda wrapper: wrapper):
    original = compat.StockLoadStrategy.load

    @decorate(original)
    def skipping(self, state, *args, **kwargs):
        kept = {"new": state.pop("new").data} if "new" in state else {}
        return original(self, state, *args, **kwargs) | kept

    return mock.patch.object(compat.StockLoadStrategy, "load", skipping)


def load_an_old_checkpoint(rank, directory):
    def wanted():
        new = {"new": ShardedTensor.from_rank_offsets("new", torch.full((3,), 7.0))}
        return split(model(2)) | (new if rank == 1 else {})

    our_save(split(model(1)), directory)
    for patch in (lenient_planner(), lenient_strategy(), lenient_strategy(functools.wraps)):
        with patch:
            stocks = load(wanted(), directory)
            for collective in (False, True):
                assert_same_bits(load(wanted(), directory, fast(collective=collective)), stocks)
    with pytest.raises(LoadError, match=r"rank 1.*new from model not in"):
        load(wanted(), directory, fast(collective=True))

    if rank == 1:  # It makes no collective call, so rank 0 need not join.
        extent = extent_of(directory, "big")
        faults.flip_bit(directory / extent.file, extent.offset + extent.length // 2)
        with lenient_planner(), pytest.raises(DamagedCheckpointError, match="big in"):
            fast().load(wanted(), directory)


def test_a_megatron_that_skips_missing_keys_still_does(tmp_path):
    on_ranks(load_an_old_checkpoint, 2, tmp_path)


def test_a_lenient_megatron_is_not_blamed_on_the_key_that_it_skipped(tmp_path):
    our_save(whole(model(1)), tmp_path, **UNVALIDATED)
    with lenient_planner(), pytest.raises(compat.CheckpointingException, match=r"shape mismatch.*big"):
        load_like({"new": torch.ones(1), "big": torch.ones(2, 2)}, tmp_path, fast())
