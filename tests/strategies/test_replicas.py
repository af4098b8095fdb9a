"""Replicas on several nodes read each byte once, and `.metadata` is read by one rank."""

import errno
import os
import socket
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from megatron.core.dist_checkpointing import ShardedObject, ShardedTensor
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from megatron_plugin import FastCkptConfig, FastLoadStrategy, FastReader, FastWriter, save_and_time
from megatron_plugin.dcp import source
from megatron_plugin.distributed import ranks, ring
from megatron_plugin.engine import read_order
from megatron_plugin.engine.exchange import Exchange
from megatron_plugin.engine.replicas import shares_of_each_rank
from megatron_plugin.errors import DamagedCheckpointError, LoadError
from megatron_plugin.runs.replacing import ReplacementGuard
from megatron_plugin.stores.input_file import InputFile
from tests.support import faults
from tests.support.checkpoints import read_index
from tests.support.ranks import on_ranks
from tests.support.reading import bytes_read
from tests.support.sharded import UNVALIDATED, load, small_blocks, split, stock_save, whole
from tests.support.tensors import blank_like

CONFIG = FastCkptConfig(block_size="256KiB", timeout=30)


def be_a_node(rank):
    socket.gethostname = lambda: f"node{rank}"


def weights(seed=1):
    """Large and small ones in turn."""
    generator, shapes = torch.Generator().manual_seed(seed), [(1024, 400), (16, 8), (200, 60), (8, 4)] * 4
    return {f"w{n}": torch.randn(shape, generator=generator) for n, shape in enumerate(shapes)}


def size_of(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


def assert_loaded(loaded, state):
    assert all(loaded[key].equal(tensor) for key, tensor in state.items())


def load_with_megatron(directory, **options):
    loaded = load(whole(blank_like(weights())), directory, FastLoadStrategy(CONFIG), **options)
    assert_loaded(loaded, weights())


def load_with_dcp(directory):
    dcp.load(state := blank_like(weights()), storage_reader=FastReader(directory, CONFIG))
    assert_loaded(state, weights())


def in_pairs(state):
    """As with tensor parallelism: all ranks want the small tensors, and two want each half of the others."""
    replica, half = divmod(dist.get_rank(), 2)
    halves = {
        key: ShardedTensor.from_rank_offsets(key, t.chunk(2)[half].clone(), (0, half, 2), replica_id=replica)
        for key, t in state.items()
        if len(t) > 16
    }
    return whole(state) | halves


def load_in_pairs(directory):
    loaded = load(in_pairs(blank_like(weights())), directory, FastLoadStrategy(CONFIG))
    assert_loaded(loaded, {key: shard.data for key, shard in in_pairs(weights()).items()})


def read_on_four_nodes(rank, root):
    be_a_node(rank)
    save_and_time(split(weights()), root / "ours", step=1, strategy=small_blocks())
    stock_save(split(weights()), root / "stock")
    counts = {}
    for directory in (root / "ours", root / "stock"):
        for way in (load_with_megatron, load_with_dcp, load_in_pairs):
            way(directory)  # The first load imports modules.
            with bytes_read() as counted:
                way(directory)
            counts[directory.name, way.__name__] = counted.nbytes / size_of(directory)
    return counts


def test_four_nodes_read_the_checkpoint_once_and_share_the_work(tmp_path):
    counts = on_ranks(read_on_four_nodes, 4, tmp_path)
    for case in counts[0]:
        assert 0.95 < sum(own[case] for own in counts) <= 1.1, case
        assert max(own[case] for own in counts) < 0.35, case


def pass_along_as_on_nccl(rank, directory):
    be_a_node(rank)
    batch = dist.batch_isend_irecv
    # Unlike NCCL's, gloo's transfers never say that they are complete before they were waited for.
    dist.batch_isend_irecv = lambda ops: [mock.Mock(is_completed=work.wait) for work in batch(ops)]
    Exchange.prepare = lambda self, _: setattr(self, "_buffers", torch.zeros(2, 256 << 10, dtype=torch.uint8))
    save_and_time(whole(weights()), directory, step=1, strategy=small_blocks())
    load_with_megatron(directory)


def test_the_batches_that_nccl_gets_carry_every_block(tmp_path):
    on_ranks(pass_along_as_on_nccl, 3, tmp_path)


class Commits(dcp.DefaultLoadPlanner):
    def commit_tensor(self, read_item, tensor):
        pass


class Finishes(dcp.DefaultLoadPlanner):
    def finish_plan(self, new_plan):
        return new_plan


def load_with_planners_and_a_bad_link(rank, directory):
    be_a_node(rank)
    save_and_time(whole(weights()), directory, step=1, strategy=small_blocks())
    read_order._WINDOW_BYTES = 1 << 20
    for planner, share in ((Commits(), 0.5), (Finishes() if rank else None, 1)):
        reader = FastReader(directory, CONFIG)
        dcp.load(state := blank_like(weights()), storage_reader=reader, planner=planner)
        assert_loaded(state, weights())
        dist.all_reduce(nbytes := torch.tensor(reader.nbytes))
        assert nbytes / 2 / size_of(directory) == pytest.approx(share, rel=0.05)

    guard = ReplacementGuard._mark_now
    errors = iter([LoadError("once")] * rank)
    with mock.patch.object(ReplacementGuard, "_mark_now", lambda self: fail(errors) or guard(self)):
        load_with_megatron(directory)

    def flipping(self, outgoing, incoming):
        has_arrived = pass_along(self, outgoing, incoming)
        for at in range(0, len(incoming or b"") - 1, 4001):
            incoming[at] ^= rank
        return has_arrived

    pass_along, ring.Ring.pass_along = ring.Ring.pass_along, flipping
    load_with_megatron(directory)


def fail(errors):
    if error := next(errors, None):
        raise error


def test_own_planners_a_passing_error_and_bits_that_flip_on_the_way_do_no_harm(tmp_path):
    on_ranks(load_with_planners_and_a_bad_link, 2, tmp_path)


def load_objects_and_unusual_tensors(rank, directory):
    be_a_node(rank)
    state = {"text": "x" * 400_000, "list": [1, 2], "turned": torch.arange(120_000.0).view(300, 400).t()}
    state |= {
        "complex": torch.ones(50_000, dtype=torch.complex64),
        "empty": torch.ones(0),
        f"own{rank}": rank,
    }
    dcp.save(state, checkpoint_id=directory)
    loaded = {key: torch.zeros_like(v) if torch.is_tensor(v) else None for key, v in state.items()}
    loaded["list"] = [0, 0]
    loaded["turned"] = loaded["turned"].to(torch.float64 if rank else torch.int32)
    dcp.load(loaded, storage_reader=FastReader(directory, CONFIG))
    assert all(loaded[k].eq(v).all() if torch.is_tensor(v) else loaded[k] == v for k, v in state.items())

    sharded = {"rng": ShardedObject("rng", [1, 2], (1,), (0,), replica_id=rank), "step": 7}
    save_and_time(sharded, directory / "objects", step=1)
    wanted = {"rng": ShardedObject("rng", None, (1,), (0,), replica_id=rank)}
    assert load(wanted, directory / "objects", FastLoadStrategy(CONFIG)) == {"rng": [1, 2], "step": 7}


def test_objects_unusual_tensors_and_other_dtypes_arrive(tmp_path):
    on_ranks(load_objects_and_unusual_tensors, 3, tmp_path)


def fail_in_every_way(rank, directory):
    be_a_node(rank)
    save_and_time(whole(weights()), directory, step=1, strategy=small_blocks())

    def assert_all_raise(kind, text):
        with pytest.raises(kind, match=text):
            load_with_megatron(directory)
        with pytest.raises(dcp.CheckpointException) as caught:
            load_with_dcp(directory)
        assert all(type(error) is kind and text in str(error) for error, _ in caught.value.failures.values())

    broken = mock.patch.object(os, "preadv", side_effect=OSError(errno.EIO, "broken"))
    with broken if rank == 2 else mock.patch.object(os, "preadv", os.preadv):
        assert_all_raise(LoadError, "EIO")  # The others must not take what they then get for damage.
    for key in ("w4", "w9"):
        name, offset, length, _ = read_index(directory).tensors[key].chunks[0, 0].extent
        for is_damaged in (True, False):
            if not rank:
                faults.flip_bit(directory / name, offset + length // 2)
            dist.barrier()
            if is_damaged:
                assert_all_raise(DamagedCheckpointError, f"{key} in {directory / name} is damaged")
    load_with_megatron(directory)
    if not rank:
        os.truncate(directory / name, offset)
    dist.barrier()
    assert_all_raise(DamagedCheckpointError, "truncated")


def test_damage_and_one_ranks_io_error_raise_on_every_rank_and_the_next_load_works(tmp_path):
    on_ranks(fail_in_every_way, 4, tmp_path)


def one_dies_in_the_exchange(rank, directory):
    be_a_node(rank)
    ranks._ROLL_CALL_S = 0.3
    save_and_time(whole(weights()), directory, step=1, strategy=small_blocks())
    pass_along, steps = ring.Ring.pass_along, iter(range(1000))
    if rank == 1:
        ring.Ring.pass_along = lambda *args: os._exit(1) if next(steps) == 5 else pass_along(*args)
    with pytest.raises(LoadError, match=r"no answer from rank 1 \("):
        load_with_megatron(directory)


def test_a_rank_that_dies_in_the_exchange_is_named_on_all_others(tmp_path):
    on_ranks(one_dies_in_the_exchange, 5, tmp_path, dying=[1])


def one_hangs_on_storage(rank, directory):
    be_a_node(rank)
    save_and_time(whole(weights()), directory, step=1, strategy=small_blocks())
    if rank == 1:
        InputFile.read_block = lambda *_: time.sleep(1000)
    with pytest.raises(LoadError, match=r"rank 1 \(node1\): no progress within the timeout"):
        load(whole(blank_like(weights())), directory, FastLoadStrategy(FastCkptConfig(timeout=3)))


def test_a_rank_whose_storage_hangs_is_named_on_all(tmp_path):
    on_ranks(one_hangs_on_storage, 2, tmp_path)


def load_apart(rank, root):
    be_a_node(rank)
    dcp.save(weights(rank), storage_writer=FastWriter(root / str(rank)), no_dist=True)
    dcp.load(own := blank_like(weights()), storage_reader=FastReader(root / str(rank)))
    assert_loaded(own, weights(rank))

    save_and_time(whole(weights()), root / "all", step=1)
    if rank == 1:
        groups = dist.group.WORLD
        before = groups._get_sequence_number_for_group()
        load_with_megatron(root / "all", **UNVALIDATED)
        dcp.load(state := blank_like(weights()), storage_reader=FastReader(root / "all"), no_dist=True)
        assert_loaded(state, weights())
        assert groups._get_sequence_number_for_group() == before


def test_ranks_may_load_different_checkpoints_and_one_alone_makes_no_collective(tmp_path):
    on_ranks(load_apart, 2, tmp_path)


def ask_for_parts(rank, directory):
    source._WHOLE_METADATA_BYTES = 0
    state = {f"w{n}": torch.arange(24.0).view(6, 4) + n for n in range(1500)}
    save_and_time(split(state) | {"step": 7}, directory, step=1)
    size, some = (directory / ".metadata").stat().st_size, {key: state[key] for key in ("w3", "w1400")}
    mesh = init_device_mesh("cpu", (2,))

    def with_megatron():
        for shard in (split, lambda state: split(state, axis=1), whole):
            loaded = load(shard(blank_like(some)), directory, FastLoadStrategy())
            assert_loaded(loaded, {key: part.data for key, part in shard(some).items()})
            assert loaded["step"] == 7

    def with_dcp(**options):
        wanted = {"w3": distribute_tensor(torch.zeros(6, 4), mesh, [Shard(1)]), "w1400": torch.zeros(6, 4)}
        dcp.load(wanted, storage_reader=FastReader(directory), **options)
        assert wanted["w3"].full_tensor().equal(state["w3"]) and wanted["w1400"].equal(state["w1400"])

    for way in (with_megatron, with_dcp):
        way()
        with bytes_read() as counted:
            way()
        assert not rank or counted.nbytes < size / 2, way

    with_dcp(planner=(planner := dcp.DefaultLoadPlanner()))
    assert planner.metadata.state_dict_metadata.keys() >= state.keys()
    with_dcp(planner=SeesEveryKey())
    with pytest.raises(dcp.CheckpointException, match="Missing key in checkpoint state_dict: gone"):
        dcp.load({"gone" if rank else "w3": torch.zeros(6, 4)}, storage_reader=FastReader(directory))
    with pytest.raises(Exception, match="gone from model not in the checkpoint"):
        load(whole({"gone": torch.zeros(2)}), directory, FastLoadStrategy())


class SeesEveryKey(dcp.DefaultLoadPlanner):
    def create_local_plan(self):
        assert "w700" in self.metadata.state_dict_metadata
        return super().create_local_plan()


def test_of_a_large_index_each_rank_gets_its_part_and_a_planner_of_the_users_all(tmp_path):
    on_ranks(ask_for_parts, 2, tmp_path)


def planned(wanted, nbytes=1):
    return shares_of_each_rank([(nbytes, item) for item in items] for items in wanted)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.lists(st.integers(0, 12), unique=True), min_size=1, max_size=6))
def test_every_ring_has_just_the_ranks_that_want_its_items_and_all_rings_get_their_turn(wanted):
    queues = []
    for rank, (items, shares) in enumerate(zip(wanted, planned(wanted), strict=True)):
        wanters = {item: [other for other, own in enumerate(wanted) if item in own] for item in items}
        seats = {items[position]: seat for seat, positions in shares for position in positions}
        assert seats.keys() == {item for item in items if len(wanters[item]) > 1}
        for item, (size, position, previous, following) in seats.items():
            members = wanters[item]
            assert size == len(members)
            assert [members[(position + step) % size] for step in (-1, 0, 1)] == [previous, rank, following]
        queues.append([wanters[items[positions[0]]] for _, positions in shares])
    while heads := [rings[0] for rings in queues if rings]:
        for member in next(own for own in heads if all(queues[member][0] == own for member in own)):
            queues[member].pop(0)


def test_a_chain_of_overlapping_pairs_takes_two_turns():
    firsts = [shares[0].seat.next for shares in planned([rank, rank + 1] for rank in range(100))]
    assert firsts == [rank ^ 1 for rank in range(100)]


@pytest.mark.parametrize(("nbytes", "sizes"), [(1000, {62, 63}), (8 << 30, {1000})])
def test_a_few_bytes_do_not_travel_through_a_thousand_ranks(nbytes, sizes):
    assert {shares[0].seat.size for shares in planned([["weight"]] * 1000, nbytes)} == sizes
