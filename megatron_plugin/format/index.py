"""What a checkpoint's `.metadata` says, read without running it and checked before it is used."""

import math
import os
import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..errors import DamagedCheckpointError, describe
from . import unpickle
from .metadata import check_trailer
from .pickle_bounds import is_usual

MAX_METADATA_BYTES = 4 << 30
_MAX_NAME_LENGTH = 4096
_MAX_DIMENSIONS = 64
_MAX_EQUAL_HASHES = 100
_INT64_END = 1 << 63

_DCP = "torch.distributed.checkpoint"
_ALLOWED = {
    f"{_DCP}.metadata": "Metadata MetadataIndex TensorStorageMetadata BytesStorageMetadata StorageMeta "
    "ChunkStorageMetadata TensorProperties _MEM_FORMAT_ENCODING",
    f"{_DCP}.filesystem": "_StorageInfo _StoragePrefix",
    f"{_DCP}.planner": "SavePlan WriteItem WriteItemType TensorWriteData BytesIOWriteData",
    "torch.serialization": "_get_layout",
    "megatron.core.dist_checkpointing.strategies.torch": "MCoreMetadata MCoreSavePlan",
    "pathlib": "Path PosixPath PurePosixPath",
    "pathlib._local": "Path PosixPath PurePosixPath",
}


class Extent(NamedTuple):
    file: str
    offset: int
    length: int
    transformed: bool = False  # compressed by a DCP extension, which only torch's reader undoes


class Chunk(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    extent: Extent


class TensorEntry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    chunks: dict[tuple[int, ...], Chunk]  # by their offsets


@dataclass(frozen=True)
class Index:
    tensors: dict[str, TensorEntry]
    objects: dict[str, Extent]
    file_ends: dict[str, int]  # how long each data file must be at least
    save_id: str | None
    transformed: bool


def parse_index(content: bytes, path: str, *, untrusted: bool = False) -> Index:
    """No class is imported. One that is not on the allow-list is ignored, or refused if `untrusted`."""
    if len(content) > MAX_METADATA_BYTES:
        raise DamagedCheckpointError(f"{path} exceeds the limit of {MAX_METADATA_BYTES >> 30} GiB")
    check_trailer(content, path)

    def stand_in(module: str, name: str) -> object:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (module, name) == ("torch", "Size"):
            return _size
        if untrusted and name not in _ALLOWED.get(module, "").split():
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not on the allow-list")
        return _Properties if name == "TensorProperties" else unpickle.Inert

    try:
        # The full check would slow a load, which goes on to unpickle the checkpoint's objects anyway.
        if untrusted or not is_usual(content):
            unpickle.check_bounds(content)
        with unpickle.gc_paused():
            # A chunk takes at least two bytes, unless tensors share their list.
            return _index(unpickle.load(content, stand_in), max_chunks=len(content) // 2)
    except Exception as error:
        raise DamagedCheckpointError(f"{path} is unusable: {describe(error)[:500]}") from error


def check_extent(extent: Extent) -> Extent:
    name, offset, length, _ = extent
    if not (type(offset) is type(length) is int and 0 <= offset < _INT64_END and 0 <= length < _INT64_END):
        raise ValueError(f"an item of {_shown(name)} has offset {_shown(offset)} and length {_shown(length)}")
    return extent


def check_name(name: object) -> None:
    if not isinstance(name, str) or "\0" in name or os.path.isabs(name) or ".." in name.split("/"):
        raise DamagedCheckpointError(f"the file name {_shown(name)} leaves the checkpoint's directory")
    if len(name) > _MAX_NAME_LENGTH:
        raise DamagedCheckpointError(f"a file name exceeds the limit of {_MAX_NAME_LENGTH} characters")
    try:
        os.fsencode(name)
    except UnicodeError:
        raise DamagedCheckpointError(f"no file can have the name {_shown(name)}") from None


def is_shape(sizes: Any) -> bool:
    return _is_point(sizes) and math.prod(filter(None, sizes)) < _INT64_END


def _is_point(numbers: object) -> bool:
    if type(numbers) is not tuple or len(numbers) > _MAX_DIMENSIONS:
        return False
    return all(type(number) is int and 0 <= number < _INT64_END for number in numbers)


def _shown(value: object) -> str:
    """Never a container's repr, which expands whatever is shared."""
    if isinstance(value, str):
        return repr(value[:200])
    small = isinstance(value, int | float) and abs(value) < 1e30
    return repr(value) if small or value is None else f"<{type(value).__name__}>"


def _size(sizes: object) -> object:
    return sizes


class _Properties(unpickle.Inert):
    def __setstate__(self, state: Any) -> None:
        self.dtype = state["dtype"] if isinstance(state, dict) else state[0]


class _Checked:
    """Tuples that were found valid. Ones made to hash alike would make every lookup slow."""

    def __init__(self) -> None:
        self.values, self._hashes = set[object](), set[int]()

    def add(self, value: object) -> None:
        self.values.add(value)
        self._hashes.add(hash(value))
        if len(self.values) - len(self._hashes) > _MAX_EQUAL_HASHES:
            raise ValueError(f"its shards exceed the limit of {_MAX_EQUAL_HASHES} with equal hashes")


def _index(metadata: Any, max_chunks: int) -> Index:
    extents, ends, transformed, places = {}, dict[str, int](), False, _Checked()
    for where, info in metadata.storage_data.items():
        name, key, offsets = info.relative_path, where.fqn, vars(where).get("offset")
        if name not in ends:
            check_name(name)
            ends[name] = 0
        _check_key(key)
        if offsets not in places.values:
            if offsets is not None and not _is_point(offsets):
                raise _outside(key)
            places.add(offsets)
        extents[key, offsets] = extent = check_extent(
            Extent(name, info.offset, info.length, bool(vars(info).get("transform_descriptors")))
        )
        transformed |= extent.transformed
        if extent.offset + extent.length > ends[name]:
            ends[name] = extent.offset + extent.length

    tensors, objects, shapes, boxes, listed = {}, {}, _Checked(), _Checked(), 0
    for key, entry in metadata.state_dict_metadata.items():
        _check_key(key)
        if not hasattr(entry, "chunks"):
            objects[key] = extents[key, None]
            continue
        if (listed := listed + len(entry.chunks)) > max_chunks:
            raise ValueError(f"its tensors exceed the limit of {max_chunks:,} shards for its size")
        shape, chunks = entry.size, dict[tuple[int, ...], Chunk]()
        if shape not in shapes.values:
            if not is_shape(shape):
                limit = f"{_MAX_DIMENSIONS} dimensions and 2^63 elements"
                raise ValueError(f"{key} has no shape within the limit of {limit}")
            shapes.add(shape)
        for chunk in entry.chunks:
            offsets, sizes = chunk.offsets, chunk.sizes
            if (shape, offsets, sizes) not in boxes.values:
                _check_box(key, shape, offsets, sizes)
                boxes.add((shape, offsets, sizes))
            if offsets not in chunks or all(sizes):  # an empty shard may share its offsets with a real one
                chunks[offsets] = Chunk(offsets, sizes, extents[key, offsets])
        if not isinstance(entry.properties.dtype, torch.dtype) or not chunks:
            raise ValueError(f"{key} has no dtype or no data")
        tensors[key] = TensorEntry(entry.properties.dtype, shape, chunks)
    save_id = getattr(getattr(metadata, "storage_meta", None), "save_id", None)
    return Index(tensors, objects, ends, save_id if isinstance(save_id, str) else None, transformed)


def _check_key(key: object) -> None:
    if type(key) is not str or len(key) > _MAX_NAME_LENGTH:
        raise ValueError(f"a key is not text within the limit of {_MAX_NAME_LENGTH} characters")


def _check_box(key: str, shape: tuple[int, ...], offsets: Any, sizes: Any) -> None:
    if not (_is_point(offsets) and _is_point(sizes)):
        raise _outside(key)
    for whole, offset, size in zip(shape, offsets, sizes, strict=True):
        if size and offset + size > whole:
            raise _outside(key)


def _outside(key: str) -> ValueError:
    return ValueError(f"a shard of {key} lies outside the tensor")
