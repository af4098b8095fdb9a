"""What a checkpoint's `.metadata` says, read without running it and checked before it is used."""

import os
import pickle
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..errors import DamagedCheckpointError, describe
from . import unpickle
from .metadata import check_trailer

MAX_METADATA_BYTES = 8 << 30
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
    check_trailer(content, path)

    def stand_in(module: str, name: str) -> object:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (module, name) == ("torch", "Size"):
            return tuple
        if untrusted and name not in _ALLOWED.get(module, "").split():
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not on the allow-list")
        return type(name, (_Properties if name == "TensorProperties" else _Inert,), {})

    try:
        if untrusted:
            unpickle.check_bounds(content)
        with unpickle.gc_paused():
            return _index(unpickle.load(content, stand_in))
    except Exception as error:
        raise DamagedCheckpointError(f"{path} is unusable: {describe(error)}") from error


def check_extent(extent: Extent) -> Extent:
    name, offset, length, _ = extent
    if type(offset) is not int or type(length) is not int or offset < 0 or length < 0:
        raise ValueError(f"an item of {name!r} has offset {offset!r} and length {length!r}")
    return extent


def check_name(name: object) -> None:
    if not isinstance(name, str) or "\0" in name or os.path.isabs(name) or ".." in name.split("/"):
        raise DamagedCheckpointError(f"the file name {name!r} leaves the checkpoint's directory")


class _Inert:
    """Takes any class's place, and only keeps its attributes."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def append(self, value: object) -> None:
        pass


class _Properties(_Inert):
    def __setstate__(self, state: Any) -> None:
        self.dtype = state["dtype"] if isinstance(state, dict) else state[0]


def _index(metadata: Any) -> Index:
    extents, ends, transformed = {}, dict[str, int](), False
    for where, info in metadata.storage_data.items():
        name = info.relative_path
        extent = check_extent(
            Extent(name, info.offset, info.length, bool(vars(info).get("transform_descriptors")))
        )
        extents[where.fqn, vars(where).get("offset")] = extent
        transformed |= extent.transformed
        if extent.offset + extent.length >= ends.get(name, 0):
            ends[name] = extent.offset + extent.length
    for name in ends:
        check_name(name)

    tensors, objects, valid_shapes = {}, {}, set[tuple[Any, ...]]()
    for key, entry in metadata.state_dict_metadata.items():
        if not isinstance(key, str):
            raise ValueError("a key is not text")
        if not hasattr(entry, "chunks"):
            objects[key] = extents[key, None]
            continue
        chunks: dict[tuple[int, ...], Chunk] = {}
        for chunk in entry.chunks:
            offsets, sizes = chunk.offsets, chunk.sizes
            if offsets not in chunks or all(sizes):  # an empty shard may share its offsets with a real one
                chunks[offsets] = Chunk(offsets, sizes, extents[key, offsets])
            if (entry.size, offsets, sizes) not in valid_shapes:
                _check_box(key, entry.size, offsets, sizes)
                valid_shapes.add((entry.size, offsets, sizes))
        if not isinstance(entry.properties.dtype, torch.dtype) or not chunks:
            raise ValueError(f"{key} has no dtype or no data")
        tensors[key] = TensorEntry(entry.properties.dtype, entry.size, chunks)
    save_id = getattr(getattr(metadata, "storage_meta", None), "save_id", None)
    return Index(tensors, objects, ends, save_id if isinstance(save_id, str) else None, transformed)


def _check_box(key: str, shape: Any, offsets: Any, sizes: Any) -> None:
    for whole, offset, size in zip(shape, offsets, sizes, strict=True):
        if any(type(n) is not int or not 0 <= n < 1 << 63 for n in (whole, offset, size)) or (
            size and offset + size > whole
        ):
            raise ValueError(f"a shard of {key} lies outside the tensor")
