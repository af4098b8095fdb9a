"""Our single files and their reader, against `torch.save`, `torch.load` and the safetensors library."""

import gc
import json
import struct
import tracemalloc
import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors import SafetensorError, safe_open
from safetensors import torch as library
from torch.testing._internal.two_tensor import TwoTensor

from megatron_plugin import FastCkptConfig
from megatron_plugin.errors import DamagedCheckpointError
from megatron_plugin.format import safetensors
from megatron_plugin.saving.checkpointer import Checkpointer
from megatron_plugin.stores.posix import PosixStore
from megatron_plugin.torchfiles.contents import save_alone
from megatron_plugin.torchfiles.image import FileImage
from megatron_plugin.torchfiles.member_file import MemberFileSave
from megatron_plugin.torchfiles.safetensors_file import SafetensorsContents
from megatron_plugin.torchfiles.torch_file import TorchFileContents
from tests.support.faults import flip_bit
from tests.support.tensors import DTYPES, bits, random_bits

SEEDED = settings(
    max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
# Some tensors span several of the smallest blocks, and some are large enough to stay views of a file's image.
SHAPES = st.one_of(
    st.lists(st.integers(0, 9), max_size=3), st.lists(st.integers(100, 400), min_size=2, max_size=2)
)


class Tagged(torch.Tensor):
    """A subclass with a storage of its own, and an attribute."""


def tensors_of(dtypes):
    return st.builds(random_bits, SHAPES.map(tuple), st.sampled_from(dtypes), st.integers(0, 9))


def tagged(tensor):
    (result := tensor.as_subclass(Tagged)).tag = "kept"
    return result


DERIVED = {
    "itself": lambda tensor: tensor,
    "transposed": lambda tensor: tensor.permute(list(reversed(range(tensor.dim())))),
    "offset": lambda tensor: tensor.reshape(-1)[1::2],
    "expanded": lambda tensor: tensor.expand(2, *tensor.shape),
    "parameter": lambda tensor: torch.nn.Parameter(tensor, requires_grad=False),
    "subclass": tagged,
    "wrapper": lambda tensor: TwoTensor(tensor, tensor.clone()),
}


@st.composite
def torch_states(draw):
    bases = draw(st.lists(tensors_of(DTYPES), min_size=1, max_size=4))
    picks = draw(st.lists(st.tuples(st.sampled_from(bases), st.sampled_from(sorted(DERIVED))), max_size=8))
    return {"tensors": [DERIVED[how](base) for base, how in picks], "text": draw(st.text(max_size=5))}


def described(state):
    """All that a load must give back: classes, layouts, bytes, and which tensors share a storage."""
    storages, rows = [], []
    for outer in state["tensors"]:
        for tensor in (outer.a, outer.b) if isinstance(outer, TwoTensor) else (outer,):
            storage = tensor.untyped_storage()
            storages.append(storage.data_ptr() if storage.nbytes() else None)
            content = torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes()
            layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()
            rows.append(
                (type(outer), getattr(outer, "tag", None), layout, content, storages.index(storages[-1]))
            )
    return rows, state["text"]


@pytest.fixture(scope="module")
def save():
    """Returns the CRC that a manifest would get. Plans are kept from example to example."""
    checkpointer = Checkpointer(FastCkptConfig(block_size="64KiB"))

    def save(contents, path):
        crcs = []
        directory = PosixStore(path.parent)
        contents.place = lambda *site: MemberFileSave(directory, lambda _, crc: crcs.append(crc), *site)
        save_alone(checkpointer, lambda: contents, PosixStore(path))
        assert crcs == [zlib.crc32(path.read_bytes())]
        return crcs[0]

    return save


def image(path, crc=None):
    return FileImage(PosixStore(path.parent), path.name, crc)


@SEEDED
@given(torch_states())
def test_torch_loads_what_torch_save_would_have_saved(save, tmp_path, state):
    ours, theirs = tmp_path / "ours.pt", tmp_path / "theirs.pt"
    crc = save(TorchFileContents(state), ours)
    torch.save(state, theirs)
    with torch.serialization.safe_globals([Tagged, TwoTensor]):
        expected = described(torch.load(theirs, weights_only=True))
        for options in (
            {"weights_only": True},
            {"weights_only": True, "mmap": True},
            {"weights_only": False},
        ):
            assert described(torch.load(ours, **options)) == expected
        for read in (image(ours, crc), image(ours), image(theirs)):
            assert described(read.torch_load("cpu", weights_only=True)) == expected


@SEEDED
@given(
    st.dictionaries(st.text(max_size=6), tensors_of(list(safetensors.CODES)), max_size=8),
    st.none() | st.dictionaries(st.text(max_size=4), st.text(max_size=4), max_size=1),
)
def test_a_safetensors_file_has_the_librarys_own_bytes(save, tmp_path, state, metadata):
    path = tmp_path / "ours.safetensors"
    assert SafetensorsContents.fits(state, metadata)
    crc = save(SafetensorsContents(state, metadata), path)
    if state:  # The library writes no valid header for empty metadata without tensors.
        assert path.read_bytes() == library.save(state, metadata)
    with safe_open(path, "pt") as file:
        assert (file.metadata(), sorted(file.keys())) == (metadata, sorted(state))
        for key, tensor in image(path, crc).safetensors().items():
            assert bits(tensor) == bits(state[key]) == bits(file.get_tensor(key))


@pytest.mark.parametrize(
    ("state", "metadata"),
    [
        ({"a": (shared := torch.ones(4)), "b": shared[2:]}, None),
        ({"a": torch.ones(2, 3).T}, None),
        ({"a": torch.ones(2).to_sparse()}, None),
        ({"a": torch.ones(2, dtype=torch.complex128)}, None),
        ({"a": 1}, None),
        ({"a": torch.ones(2)}, {"step": 1}),
    ],
)
def test_what_the_library_refuses_is_left_to_it(state, metadata):
    assert not SafetensorsContents.fits(state, metadata)
    with pytest.raises((RuntimeError, ValueError, TypeError, KeyError, SafetensorError)):
        library.save(state, metadata)


@SEEDED
@given(st.data())
def test_the_reader_finds_any_flipped_bit_that_changes_a_load(save, tmp_path, data):
    state = {"large": random_bits((300, 300), torch.float32), "small": torch.arange(5)}
    is_zip = data.draw(st.booleans())
    path = tmp_path / ("a.pt" if is_zip else "a.safetensors")
    crc = save(TorchFileContents(state) if is_zip else SafetensorsContents(state, None), path)
    flip_bit(path, data.draw(st.integers(0, path.stat().st_size - 1)))
    with pytest.raises(DamagedCheckpointError, match=path.name):
        image(path, crc)
    if is_zip:
        try:
            loaded = image(path).torch_load(weights_only=True)
        except (DamagedCheckpointError, RuntimeError):
            return
        assert all(bits(loaded[key]) == bits(state[key]) for key in state)


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) >> 8


def test_a_loaded_tensor_keeps_only_its_own_memory(tmp_path):
    torch.save([torch.ones(16 << 20), torch.ones(1 << 20), torch.tensor(3)], path := tmp_path / "a.pt")
    large, kept, counter = image(path).torch_load()
    before = resident_mib()
    del large
    gc.collect()
    assert before - resident_mib() >= 60 and kept.sum() == 1 << 20 and counter == 3


def with_header(text, data=b""):
    text = text if isinstance(text, bytes) else json.dumps(text).encode()
    return struct.pack("<Q", len(text)) + text + data


def entry(shape, start, end, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


MALFORMED = {
    "empty": lambda: b"",
    "length past the end": lambda: struct.pack("<Q", 1 << 62) + b"{}",
    "no JSON": lambda: with_header(b"\xff{"),
    "no object": lambda: with_header([]),
    "deep": lambda: with_header(b'{"a":' + b"[" * 1_000_000),
    "many values": lambda: with_header(b'{"a":[' + b"[]," * 10_000_000 + b"0]}"),
    "long number": lambda: with_header(b'{"a":' + b"9" * 1_000_000 + b"}"),
    "huge shape": lambda: with_header({"a": entry([1 << 62] * 60, 0, 1)}, b"x"),
    "negative size": lambda: with_header({"a": entry([-1, -1], 0, 1)}, b"x"),
    "gap": lambda: with_header({"a": entry([1], 1, 2)}, b"xx"),
    "overlap": lambda: with_header({"a": entry([2], 0, 2), "b": entry([1], 1, 2)}, b"xx"),
    "cut": lambda: with_header({"a": entry([2], 0, 2)}, b"x"),
    "too long": lambda: with_header({"a": entry([1], 0, 1)}, b"xx"),
    "unknown dtype": lambda: with_header({"a": entry([1], 0, 1, "Q7")}, b"x"),
    "metadata of numbers": lambda: with_header({"__metadata__": {"a": 1}}),
}


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_header_is_refused_in_bounded_memory(tmp_path, name):
    (path := tmp_path / "a.safetensors").write_bytes(content := MALFORMED[name]())
    tracemalloc.start()
    try:
        with pytest.raises(DamagedCheckpointError, match="not a valid safetensors file"):
            image(path)
        assert tracemalloc.get_traced_memory()[1] < (4 << 20) + 3 * len(content)
    finally:
        tracemalloc.stop()
    with pytest.raises(SafetensorError):
        safe_open(path, "pt")
