"""A part of a large tensor is read and checked without the rest."""

import io
import zipfile
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_plugin import FastCkptConfig, FastWriter
from megatron_plugin.engine.read_job import ReadJob
from megatron_plugin.engine.reader import Request
from megatron_plugin.engine.resources import IoResources
from megatron_plugin.errors import DamagedCheckpointError
from megatron_plugin.format import container, tensors
from megatron_plugin.stores.posix import PosixStore
from tests.support import faults
from tests.support.checkpoints import read_index
from tests.support.reading import bytes_read

RESOURCES = IoResources(FastCkptConfig())


def saved(directory, tensor, writer=FastWriter):
    dcp.save({"t": tensor}, storage_writer=writer(directory))
    (chunk,) = read_index(directory).tensors["t"].chunks.values()
    return chunk.extent


def read(directory, extent, tensor, *boxes):
    """Checks the values, and returns the bytes that it took."""
    targets = [(torch.zeros(sizes, dtype=tensor.dtype), corner) for corner, sizes in boxes]
    job = ReadJob(RESOURCES, PosixStore(directory))
    with bytes_read() as counted:
        job.run([Request("t", extent, tuple(tensor.shape), targets, dtype=tensor.dtype)])
    assert all(
        target.equal(tensors.narrow(tensor, box)) for (target, _), box in zip(targets, boxes, strict=True)
    )
    return counted.nbytes


@pytest.mark.parametrize(("rows", "first"), [(1024, 128), (1024, 896), (4104, 513), (4104, 777)])
def test_an_eighth_of_the_rows_costs_at_most_a_quarter_more(tmp_path, rows, first):
    extent = saved(tmp_path, tensor := torch.randn(rows, 1024))
    box = ((first, 0), (rows // 8, 1024))
    read(tmp_path, extent, tensor, box)  # The first load imports modules.
    assert tensor.nbytes / 8 < read(tmp_path, extent, tensor, box) <= 1.25 * tensor.nbytes / 8


def test_the_same_rows_of_each_expert(tmp_path):
    extent = saved(tmp_path, tensor := torch.randn(1, 4, 1024, 1024))
    box = ((0, 0, 256, 0), (1, 4, 128, 1024))
    read(tmp_path, extent, tensor, box)
    assert read(tmp_path, extent, tensor, box) <= 1.25 * tensor.nbytes / 8


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    directory, tensor = tmp_path_factory.mktemp("odd"), torch.randn(3, 701, 1001).to(torch.bfloat16)
    return (
        directory,
        saved(directory, tensor, lambda d: FastWriter(d, FastCkptConfig(block_size="1MiB"))),
        tensor,
    )


def boxes_in(shape):
    runs = [st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(sorted) for size in shape]
    return st.tuples(*runs).map(lambda runs: (tuple(a for a, _ in runs), tuple(b - a for a, b in runs)))


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(boxes=st.lists(boxes_in((3, 701, 1001)), min_size=1, max_size=3))
def test_any_boxes_come_back_and_nothing_is_read_twice(odd, boxes):
    assert read(*odd, *boxes) < 1.05 * odd[2].nbytes


def test_torch_and_zipfile_accept_the_container(odd):
    directory, (name, offset, length, _), tensor = odd
    content = (directory / name).read_bytes()[offset : offset + length]
    assert zipfile.ZipFile(io.BytesIO(content)).testzip() is None
    assert torch.load(io.BytesIO(content), weights_only=True).equal(tensor)


def test_damage_in_the_part_is_named_and_damage_elsewhere_does_no_harm(tmp_path):
    extent = saved(tmp_path, tensor := torch.randn(1024, 1024))
    faults.flip_bit(tmp_path / extent.file, extent.offset + tensor.nbytes // 16)
    read(tmp_path, extent, tensor, ((512, 0), (128, 1024)))
    with pytest.raises(DamagedCheckpointError, match=rf"t in .*{extent.file} is damaged: its CRC-32"):
        read(tmp_path, extent, tensor, ((0, 0), (128, 1024)))


def test_a_damaged_sections_crc_costs_only_a_read_of_the_whole_tensor(tmp_path):
    extent = saved(tmp_path, tensor := torch.randn(1024, 1024))
    frame = container.tensor_frame(tensor.dtype, (1024, 1024))
    faults.flip_bit(
        tmp_path / extent.file, extent.offset + len(frame.head) + frame.nbytes + frame.sections.at
    )
    assert read(tmp_path, extent, tensor, ((0, 0), (128, 1024))) > tensor.nbytes


@pytest.mark.parametrize("writer", [FastWriter, dcp.FileSystemWriter], ids=["an earlier release", "stock"])
def test_a_container_without_sections_is_read_whole_and_once(tmp_path, writer):
    earlier = lambda dtype, shape: container.tensor_frame(dtype, shape, False)  # noqa: E731
    with mock.patch("megatron_plugin.dcp.writer.tensor_frame", earlier):
        extent = saved(tmp_path, tensor := torch.randn(1024, 1024), writer)
    box = ((128, 0), (128, 1024))
    read(tmp_path, extent, tensor, box)
    assert tensor.nbytes < read(tmp_path, extent, tensor, box) < 1.05 * tensor.nbytes
