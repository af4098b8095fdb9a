"""What a checkpoint's `.metadata` says, read without running it and checked before it is used."""

import contextlib
import hashlib
import pickle
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import DamagedCheckpointError, describe
from . import table, unpickle
from .entries import (
    Checked,
    Chunk,
    Extent,
    Index,
    TensorEntry,
    abridged,
    check_box,
    check_extent,
    check_key,
    check_name,
    check_shape,
    is_point,
    is_shape,
    outside,
)
from .metadata import check_trailer, tables_in
from .pickle_bounds import is_usual

__all__ = [
    "MAX_METADATA_BYTES",
    "Chunk",
    "Extent",
    "Index",
    "TensorEntry",
    "check_extent",
    "check_name",
    "is_shape",
    "parse_abridged",
    "parse_index",
]

MAX_METADATA_BYTES = 4 << 30
_REMEMBERED = 64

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


_abridged_by_digest: dict[bytes, Index] = {}


def parse_index(content: bytes, path: str, *, untrusted: bool = False) -> Index:
    """No class is imported. One that is not on the allow-list is ignored, or refused if `untrusted`.

    Our own files are read from their table. If `untrusted`, that must say what the pickle tells stock.
    """
    with _checking(content, path), unpickle.gc_paused():
        tables = tables_in(content)
        if tables and not untrusted:
            return table.decode(tables.whole)
        index = _unpickled(content, unpickle.Inert, untrusted)
        if tables:
            listed = table.decode(tables.whole)
            if _said(listed) != _said(index) or _said(table.decode(tables.abridged)) != _said(
                abridged(listed)
            ):
                raise ValueError("its tables differ from its pickle")
        return index


def parse_abridged(content: bytes, path: str) -> Index:
    """`abridged(parse_index(...))`, for a thread beside training: it never keeps the GIL for long.

    Ours has that ready. Any other is unpickled once in this process.
    """
    with _checking(content, path):
        if tables := tables_in(content):
            return table.decode(tables.abridged)
        digest = hashlib.sha256(content).digest()
        if not (short := _abridged_by_digest.get(digest)):
            with unpickle.gc_paused():
                short = abridged(index := _unpickled(content, _FreedInSteps, untrusted=False))
                while index.tensors:
                    index.tensors.popitem()
            for oldest in list(_abridged_by_digest)[: 1 - _REMEMBERED]:
                _abridged_by_digest.pop(oldest, None)
            _abridged_by_digest[digest] = short
        return short


@contextlib.contextmanager
def _checking(content: bytes, path: str) -> Iterator[None]:
    if len(content) > MAX_METADATA_BYTES:
        raise DamagedCheckpointError(f"{path} exceeds the limit of {MAX_METADATA_BYTES >> 30} GiB")
    check_trailer(content, path)
    try:
        yield
    except Exception as error:
        raise DamagedCheckpointError(f"{path} is unusable: {describe(error)[:500]}") from error


def _said(index: Index) -> object:
    return index.tensors, index.objects, index.save_id


def _unpickled(content: bytes, inert: type[unpickle.Inert], untrusted: bool) -> Index:
    def stand_in(module: str, name: str) -> object:
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (module, name) == ("torch", "Size"):
            return _size
        if untrusted and name not in _ALLOWED.get(module, "").split():
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not on the allow-list")
        return _Properties if name == "TensorProperties" else inert

    # The full check would slow a load, which goes on to unpickle the checkpoint's objects anyway.
    if untrusted or not is_usual(content):
        unpickle.check_bounds(content)
    # A chunk takes at least two bytes, unless tensors share their list.
    return _index(unpickle.load(content, stand_in), max_chunks=len(content) // 2)


class _FreedInSteps(unpickle.Inert):
    def __del__(self) -> None:
        """Freeing a million objects keeps the GIL throughout, unless Python code runs in between."""


def _size(sizes: object) -> object:
    return sizes


class _Properties(unpickle.Inert):
    def __setstate__(self, state: Any) -> None:
        self.dtype = state["dtype"] if isinstance(state, dict) else state[0]


def _index(metadata: Any, max_chunks: int) -> Index:
    extents, ends, transformed, places = {}, dict[str, int](), False, Checked()
    for where, info in metadata.storage_data.items():
        name, key, offsets = info.relative_path, where.fqn, vars(where).get("offset")
        if name not in ends:
            check_name(name)
            ends[name] = 0
        check_key(key)
        if offsets not in places.values:
            if offsets is not None and not is_point(offsets):
                raise outside(key)
            places.add(offsets)
        extents[key, offsets] = extent = check_extent(
            Extent(name, info.offset, info.length, bool(vars(info).get("transform_descriptors")))
        )
        transformed |= extent.transformed
        if extent.offset + extent.length > ends[name]:
            ends[name] = extent.offset + extent.length

    tensors, objects, shapes, boxes, listed = {}, {}, Checked(), Checked(), 0
    for key, entry in metadata.state_dict_metadata.items():
        check_key(key)
        if not hasattr(entry, "chunks"):
            objects[key] = extents[key, None]
            continue
        if (listed := listed + len(entry.chunks)) > max_chunks:
            raise ValueError(f"its tensors exceed the limit of {max_chunks:,} shards for its size")
        shape, chunks = entry.size, dict[tuple[int, ...], Chunk]()
        if shape not in shapes.values:
            check_shape(key, shape)
            shapes.add(shape)
        for chunk in entry.chunks:
            offsets, sizes = chunk.offsets, chunk.sizes
            if (shape, offsets, sizes) not in boxes.values:
                check_box(key, shape, offsets, sizes)
                boxes.add((shape, offsets, sizes))
            if offsets not in chunks or all(sizes):  # an empty shard may share its offsets with a real one
                chunks[offsets] = Chunk(offsets, sizes, extents[key, offsets])
        if not isinstance(entry.properties.dtype, torch.dtype) or not chunks:
            raise ValueError(f"{key} has no dtype or no data")
        tensors[key] = TensorEntry(entry.properties.dtype, shape, chunks)
    save_id = getattr(getattr(metadata, "storage_meta", None), "save_id", None)
    return Index(tensors, objects, ends, save_id if isinstance(save_id, str) else None, transformed)
