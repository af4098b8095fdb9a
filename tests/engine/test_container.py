import io
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_plugin.engine.blocks import Copier, Sealer
from megatron_plugin.engine.staging import Pool
from megatron_plugin.format import container, tensors
from megatron_plugin.format.layout import PAGE, lay_out
from tests.support.tensors import DTYPES, bits, random_bits


def images(sources, files, block_size):
    """Each tensor's container, cut from the blocks that the writers would write."""
    layout = lay_out([container.tensor_frame(t.dtype, tuple(t.shape)) for t in sources], files, block_size)
    copier, sealer, (slot,) = (
        Copier(layout, sources),
        Sealer(layout, beside_training=True),
        Pool(block_size).first(1),
    )
    contents = [bytearray() for _ in layout.file_sizes]
    for block in layout.blocks:
        assert block.offset == len(contents[block.file]) and block.offset % PAGE == 0
        assert 0 < block.length <= block_size
        slot.memory[:] = b"\xff" * block_size
        torch._foreach_copy_(*copier.pairs(block, slot))
        sealer.seal(block, slot.memory)
        contents[block.file] += slot.memory[: block.length]
    assert list(map(len, contents)) == layout.file_sizes and len(contents) <= files
    places = zip(layout.places, layout.frames, strict=True)
    return [bytes(contents[file][offset : offset + frame.length]) for (file, offset), frame in places]


def assert_valid(image, tensor):
    assert zipfile.ZipFile(io.BytesIO(image)).testzip() is None
    assert bits(torch.load(io.BytesIO(image), weights_only=True)) == bits(tensor)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (33, 7), (301, 211)])
def test_torch_loads_a_container_and_its_crcs_are_true(dtype, shape):
    tensor = random_bits(shape, dtype)
    assert_valid(images([tensor], 1, 4 * PAGE)[0], tensor)


def test_every_position_of_a_tail_against_the_end_of_a_block():
    for nbytes in range(4 * PAGE - 1000, 4 * PAGE + 100, 7):
        sources = [random_bits((nbytes,), torch.uint8), torch.ones(3)]
        for image, tensor in zip(images(sources, 1, 4 * PAGE), sources, strict=True):
            assert_valid(image, tensor)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.integers(0, 12 * PAGE) | st.integers(0, 300), min_size=1, max_size=20), st.integers(1, 5))
def test_any_mix_of_sizes_survives_the_layout(sizes, files):
    sources = [random_bits((size,), torch.uint8, size) for size in sizes]
    for image, tensor in zip(images(sources, files, 4 * PAGE), sources, strict=True):
        assert_valid(image, tensor)


def test_small_shards_share_a_write_and_a_large_one_is_split():
    small, large = (
        container.tensor_frame(torch.float32, (64,)),
        container.tensor_frame(torch.uint8, (10 << 20,)),
    )
    assert len(lay_out([small] * 1000, 1, 4 << 20).blocks) == 1
    assert len(lay_out([large], 1, 4 << 20).blocks) == 3


@pytest.mark.parametrize("length", [1, 100_000])
def test_an_object_loads_with_any_padding_that_fits_its_slot(length):
    archive = tensors.serialize("x" * length)
    slots = [
        slot for slot in range(0, 3 * len(archive) + 4000, 101) if container.fits_slot(len(archive), slot)
    ]
    assert len(archive) < slots[0] < container.slot_for(len(archive)) < slots[-1] < 3 * len(archive) + 3000
    for slot in slots:
        grown = io.BytesIO(container.padded(archive, slot))
        assert len(grown.getvalue()) == slot and torch.load(grown) == "x" * length
        assert zipfile.ZipFile(grown).testzip() is None
