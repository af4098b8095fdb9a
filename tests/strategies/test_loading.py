"""FastLoadStrategy gives what stock gives, or an error."""

import errno
import math
import os

import pytest
import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.strategies.fully_parallel import FullyParallelLoadStrategyWrapper

from megatron_plugin import DamagedCheckpointError, FastCkptConfig, FastLoadStrategy, save_and_time
from megatron_plugin.errors import LoadError
from megatron_plugin.format.names import COMMON_FILE, COMMON_KEY
from megatron_plugin.mcore import compat
from megatron_plugin.mcore.load import load_checked
from tests.strategies import stock_checkpoint
from tests.support import faults
from tests.support.checkpoints import examine, read_index
from tests.support.ranks import on_ranks
from tests.support.sharded import (
    UNVALIDATED,
    load,
    load_like,
    model,
    per_rank,
    small_blocks,
    split,
    stock_save,
    whole,
)
from tests.support.tensors import Quantized, assert_same_bits, awkward_tensors, blank_like

pytestmark = pytest.mark.usefixtures("one_rank")
STOCK_VERSIONS = ["0.15.3", "0.16.1", "0.17.1", "0.18.2", "0.19.2", "0.20.1", "0.21.0"]


def fast(**options):
    return FastLoadStrategy(FastCkptConfig(block_size="64KiB"), **options)


def our_save(sharded, directory, **options):
    strategy = small_blocks(log_file=os.devnull, files_per_rank=2)
    save_and_time(sharded, directory, step=1, strategy=strategy, **options)


def extent_of(directory, key):
    return list(read_index(str(directory)).tensors[key].chunks.values())[-1].extent


@pytest.mark.parametrize("save", [our_save, stock_save])
def test_it_loads_ours_and_stocks(tmp_path, save):
    state, strategy = awkward_tensors(), fast()
    save({**whole(state), "nested": [{3: per_rank("o", [1, 2])}], "step": 4}, tmp_path, **UNVALIDATED)
    assert_same_bits(load_like(state, tmp_path, strategy), state)
    assert strategy.nbytes > state["whole"].nbytes
    for loader in (load, load_checked):
        assert loader({"nested": [{3: per_rank("o", None)}]}, tmp_path, fast()) == {
            "nested": [{3: [1, 2]}],
            "step": 4,
        }


@pytest.mark.parametrize("version", STOCK_VERSIONS)
def test_a_checkpoint_of_each_stock_version(version):
    directory, expected = stock_checkpoint.DIRECTORY / version, stock_checkpoint.tensors()
    assert not examine(str(directory), contents=True, untrusted=True).problems
    for strategy in (fast(), compat.StockLoadStrategy()):
        loaded = strategy.load(stock_checkpoint.sharded(blank_like(expected)), directory)
        assert loaded.pop("object") == {"seed": 3}
        assert_same_bits(
            loaded | {"layers": torch.stack([row.view(-1) for row in loaded["layers"]])}, expected
        )


@pytest.mark.parametrize("save", [our_save, stock_save])
@pytest.mark.parametrize("key", ["small", "big"])
@pytest.mark.parametrize("damage", ["flip", "truncate", "remove"])
def test_damage_names_file_and_tensor(tmp_path, save, key, damage):
    state = {key: model(1)[key]}
    save(whole(state), tmp_path)
    name, offset, length, _ = extent_of(tmp_path, key)
    if damage == "flip":
        faults.flip_bit(tmp_path / name, offset + length // 2)
    elif damage == "truncate":
        os.truncate(tmp_path / name, offset + length // 2)
    else:
        os.unlink(tmp_path / name)
    with pytest.raises(DamagedCheckpointError) as caught:
        fast().load(whole(blank_like(state)), tmp_path)
    common = read_index(str(tmp_path)).objects.get(COMMON_KEY)  # read first, where it is among the shards
    first_lost = {"flip": math.inf, "truncate": offset, "remove": 0}[damage]
    lost_too = common and common.file == name and common.offset >= first_lost
    assert f"{'common state' if lost_too else key} in {tmp_path / name}" in str(caught.value)


def test_damage_to_the_common_state(tmp_path):
    our_save({**whole(model(1)), "text": "unmistakable"}, tmp_path)
    extent = read_index(str(tmp_path)).objects.get(COMMON_KEY)
    path = tmp_path / (extent.file if extent else COMMON_FILE)
    faults.flip_bit(path, path.read_bytes().index(b"unmistakable"))
    for loader in (load, load_checked):
        with pytest.raises(DamagedCheckpointError, match="common state"):
            loader(whole(model(1)), tmp_path, fast())


def test_an_io_error_is_not_damage_and_the_next_load_works(tmp_path):
    our_save(whole(model(1)), tmp_path)
    with faults.failing("preadv", errno.EIO), pytest.raises(LoadError, match=r"\.distcp.*EIO"):
        load_like(model(1), tmp_path, fast())
    assert_same_bits(load_like(model(1), tmp_path, fast()), model(1))


def test_quantized_targets_get_whole_checked_shards(tmp_path):
    values = torch.arange(60_000.0).remainder(50).view(200, 300)
    our_save(whole({"w": values}), tmp_path)
    target = Quantized(torch.zeros(200, 300, dtype=torch.int8))
    fast().load(whole({"w": target}), tmp_path)
    assert target.dequantize().equal(values)
    faults.flip_bit(tmp_path / extent_of(tmp_path, "w").file, 100_000)
    with pytest.raises(DamagedCheckpointError, match="w in"):
        fast().load(whole({"w": target}), tmp_path)


@pytest.mark.parametrize("rows", [200, 300])
def test_padded_vocabularies_and_shards_without_data(tmp_path, rows):
    our_save(whole(model(1)), tmp_path)

    def wanted():
        padded = ShardedTensor.from_rank_offsets("big", torch.ones(rows, 120), allow_shape_mismatch=True)
        return {"big": padded, "small": whole(model(2))["small"].without_data()}

    assert_same_bits(load(wanted(), tmp_path, fast()), load(wanted(), tmp_path))


def test_mismatches_and_strictness(tmp_path):
    our_save(whole(model(1)), tmp_path)
    with pytest.raises(compat.CheckpointingException, match=r"Global shape mismatch.*big"):
        load_like(model(1, rows=8), tmp_path, fast())
    with pytest.raises(KeyError, match="new"):
        load_like({"new": torch.ones(1)}, tmp_path, fast())
    for loader in (load, load_checked):
        state = whole({"big": torch.zeros(240, 120), "new": torch.ones(1)})
        loaded, missing, unexpected = loader(state, tmp_path, fast(), strict="return_all")
        assert (missing, unexpected) == ({"small", "bias"}, {"new"}) and loaded["big"].equal(model(1)["big"])


def save_split(rank, directory):
    our_save(split(model(1, rows=960)), directory)


def reshard(rank, directory):
    for axis in (0, 1):
        ours, stocks = (load(split(model(2, rows=960), axis), directory, s) for s in (fast(), None))
        assert_same_bits(ours, stocks)
        assert ours["big"].equal(model(1, rows=960)["big"].chunk(dist.get_world_size(), axis)[rank])


def test_loading_at_other_sizes(tmp_path):
    on_ranks(save_split, 3, tmp_path)
    for size in (2, 4):
        on_ranks(reshard, size, tmp_path)
    assert_same_bits(load_like(model(1, rows=960), tmp_path, fast()), model(1, rows=960))


def load_in_parallel(rank, directory):
    our_save(whole(model(1)), directory)
    strategy = fast(collective=True)
    wrapper = FullyParallelLoadStrategyWrapper(strategy, exchange_algo="gather_object")
    assert_same_bits(load_like(model(1), directory, wrapper), model(1))
    nbytes = strategy.nbytes
    dist.barrier()
    if rank == 0:
        extent = extent_of(directory, "big")
        faults.flip_bit(directory / extent.file, extent.offset + 5000)
    dist.barrier()
    with pytest.raises(DamagedCheckpointError, match="big in"):
        load_like(model(1), directory, wrapper)
    return nbytes


def test_the_fully_parallel_load_shares_the_reading_and_the_error(tmp_path):
    nbytes = on_ranks(load_in_parallel, 2, tmp_path)
    assert 0 < min(nbytes) < model(1)["big"].nbytes < max(nbytes)
