"""FastWriter and FastReader under plain torch.distributed.checkpoint."""

import errno
import os
import pickletools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from megatron_plugin import FastCkptConfig, FastReader, FastWriter
from tests.support import faults
from tests.support.ranks import on_ranks
from tests.support.tensors import Quantized, assert_same_bits, awkward_tensors, blank_like

SMALL = FastCkptConfig(block_size="64KiB")


def loaded(like, directory, reader=None):
    targets = blank_like(like)
    dcp.load(targets, storage_reader=reader or dcp.FileSystemReader(directory))
    return targets


@pytest.mark.parametrize("backend", ["direct", "buffered"])
def test_stock_reads_what_we_write(tmp_path, backend):
    state = awkward_tensors()
    config = FastCkptConfig(block_size="64KiB", backend=backend, files_per_rank=3)
    dcp.save(
        {**state, "extra": {"step": 7, "name": "x" * 200_000}}, storage_writer=FastWriter(tmp_path, config)
    )
    faults.assert_our_writer_ran(tmp_path)
    assert_same_bits(loaded(state, tmp_path), state)
    for reader in (dcp.FileSystemReader(tmp_path), FastReader(tmp_path, config)):
        objects = {"extra": {"step": 0, "name": ""}}
        dcp.load(objects, storage_reader=reader)
        assert objects == {"extra": {"step": 7, "name": "x" * 200_000}}


@pytest.mark.parametrize("writer", [dcp.FileSystemWriter, FastWriter])
@pytest.mark.parametrize("cached", [True, False])
def test_we_read_ours_and_stocks(tmp_path, writer, cached):
    state = awkward_tensors()
    dcp.save(state, storage_writer=writer(tmp_path))
    for name in faults.data_files(tmp_path):
        with open(tmp_path / name, "rb") as file:
            file.read() if cached else os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    with faults.intercept("preadv", lambda real, *arguments: real(*arguments)) as reads:
        assert_same_bits(loaded(state, tmp_path, FastReader(tmp_path, SMALL)), state)
    assert reads


def test_loading_converts_dtypes_and_fills_strided_and_quantized_targets(tmp_path):
    values = torch.arange(60_000.0).remainder(50).view(200, 300)
    dcp.save(dict.fromkeys("abc", values), storage_writer=FastWriter(tmp_path))
    codes = torch.zeros(200, 300, dtype=torch.int8)
    targets = {
        "a": torch.zeros(200, 300, dtype=torch.float64),
        "b": torch.zeros(300, 200).t(),
        "c": Quantized(codes),
    }
    dcp.load(targets, storage_reader=FastReader(tmp_path, SMALL))
    assert targets["a"].equal(values.double()) and targets["b"].equal(values)
    assert targets["c"].dequantize().equal(values)


def test_a_checkpoint_without_crcs_loads_with_a_notice(tmp_path, caplog):
    state = {"small": torch.randn(5), "large": torch.randn(100_000)}
    torch.serialization.set_crc32_options(False)
    try:
        dcp.save(state, checkpoint_id=tmp_path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same_bits(loaded(state, tmp_path, FastReader(tmp_path, SMALL)), state)
    assert caplog.text.count("written without CRCs") == 1


def test_metadata_holds_nothing_of_ours_and_a_path_that_every_python_reads(tmp_path):
    dcp.save({"a": torch.ones(2)}, storage_writer=FastWriter(tmp_path))
    words = {argument for _, argument, _ in pickletools.genops((tmp_path / ".metadata").read_bytes())}
    assert "_StorageInfo" in words
    assert not [word for word in words if str(word).startswith("megatron_plugin")]
    assert [word for word in words if str(word).startswith("pathlib")] == ["pathlib PosixPath"]


def test_the_stock_backend_uses_torchs_writer(tmp_path):
    dcp.save({"a": torch.ones(2)}, storage_writer=FastWriter(tmp_path, FastCkptConfig(backend="stock")))
    assert faults.data_files(tmp_path) == ["__0_0.distcp"]


def test_a_failed_overwrite_keeps_the_old_checkpoint(tmp_path):
    old = {"a": torch.ones(9)}
    dcp.save(old, storage_writer=FastWriter(tmp_path))
    before = sorted(os.listdir(tmp_path))
    with faults.failing("fsync", errno.EIO), pytest.raises(dcp.CheckpointException, match="EIO"):
        dcp.save({"a": torch.zeros(9)}, storage_writer=FastWriter(tmp_path))
    assert sorted(os.listdir(tmp_path)) == before
    assert_same_bits(loaded(old, tmp_path), old)


def save_dtensors(rank, directory, state):
    mesh = init_device_mesh("cpu", (2,))

    def spread(tensors, axis):
        return {
            k: distribute_tensor(t, mesh, [Replicate() if k == "copy" else Shard(axis)])
            for k, t in tensors.items()
        }

    dcp.save(spread(state, 0), storage_writer=FastWriter(directory, SMALL))
    resharded = spread(blank_like(state), 1)
    dcp.load(resharded, storage_reader=FastReader(directory, SMALL))
    assert_same_bits({key: tensor.full_tensor() for key, tensor in resharded.items()}, state)


def test_dtensors_on_two_ranks_with_resharding(tmp_path):
    state = {"uneven": torch.randn(301, 203), "one row": torch.randn(1, 4), "copy": torch.randn(5, 5)}
    on_ranks(save_dtensors, 2, tmp_path, state)
    faults.assert_our_writer_ran(tmp_path)
    assert_same_bits(loaded(state, tmp_path), state)
