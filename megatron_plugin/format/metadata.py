"""Makes the bytes of a `.metadata` file, and finds the tables and the CRC that follow its pickle."""

import os
import re
import secrets
import struct
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta
from zlib_ng.zlib_ng import crc32, crc32_combine

from ..errors import DamagedCheckpointError
from . import bulk_pickle, table
from .entries import Chunk, Extent, Index, TensorEntry, abridged

METADATA = ".metadata"
DATA_SUFFIX = ".distcp"
# Earlier releases wrote the second form.
_TAGGED = re.compile(r"__\d+_\d+(?:(\d{19})|_([0-9a-f]{16}))\.distcp")
# Unpickling stops at the pickle's end, so stock readers never see this.
_TRAILER_MAGIC = b"fast-ckpt crc32"
_TRAILER = struct.Struct(f"<{len(_TRAILER_MAGIC)}sI")
_TABLES_MAGIC = b"fast-ckpt tables 1"
_TABLES_END = struct.Struct(f"<2Q{len(_TABLES_MAGIC)}s")
ENDING_BYTES = _TABLES_END.size + _TRAILER.size


class Tables(NamedTuple):
    whole: memoryview
    abridged: memoryview


def new_tag() -> int:
    """A number for one save."""
    return secrets.randbits(63)


def data_file_name(rank: int, file: int, tag: int | None = None) -> str:
    """Without a tag, the name that torch's writer would give the file."""
    return tagged(f"__{rank}_{file}{DATA_SUFFIX}", tag)


def tagged(name: str, tag: int | None) -> str:
    """A name that no other save uses, and that still fits torch's pattern `__RANK_NUMBER.distcp`."""
    return name if tag is None else f"{name.removesuffix(DATA_SUFFIX)}{tag:019d}{DATA_SUFFIX}"


def tag_in(name: str) -> str | None:
    """None unless our writer has tagged this data file."""
    match = _TAGGED.fullmatch(name)
    return match and (match[1] or match[2])


def new_storage_meta(checkpoint_id: str | os.PathLike[str] | None = None) -> StorageMeta:
    """As torch's writer makes it. The `save_id` gives each save a fingerprint of its own."""
    return StorageMeta(checkpoint_id=checkpoint_id, save_id=str(uuid.uuid4()))


class _Kept(NamedTuple):
    """Bytes that all saves of a plan share."""

    content: bytes
    crc: int

    @classmethod
    def of(cls, content: bytes) -> "_Kept":
        return cls(content, crc32(content))


class MetadataImage:
    """A `.metadata` whose file names and `storage_meta` can change without pickling its entries again.

    It lists what `metadata` does, at `locations`, and `more_tensors`, which are far cheaper to write.
    """

    def __init__(
        self,
        metadata: Metadata,
        locations: Iterable[tuple[MetadataIndex, Any]],
        more_tensors: Mapping[str, TensorEntry] | None = None,
    ) -> None:
        tensors = more_tensors or {}
        metadata.storage_data, metadata.storage_meta = dict(locations), StorageMeta()
        if hasattr(filesystem, "CURRENT_DCP_VERSION"):
            metadata.version = filesystem.CURRENT_DCP_VERSION
        files = {place.relative_path for place in metadata.storage_data.values()}
        files.update(chunk.extent.file for entry in tensors.values() for chunk in entry.chunks.values())
        self._files = sorted(files)
        self._body = _Kept.of(b"".join(bulk_pickle.body(metadata, tensors, self._files)))
        self._tables = [(_Kept.of(start), names) for start, names in _tables(metadata, tensors)]

    def content(self, storage_meta: StorageMeta, tag: int | None = None) -> bytes:
        names = {name: tagged(name, tag) for name in self._files}
        parts = [*map(_Kept.of, bulk_pickle.opening(storage_meta, list(names.values()))), self._body]
        lengths = []
        for start, files in self._tables:
            ending = table.ending([names[name] for name in files], storage_meta.save_id)
            parts += [start, _Kept.of(ending)]
            lengths.append(len(start.content) + len(ending))
        if lengths:
            parts.append(_Kept.of(_TABLES_END.pack(*lengths, _TABLES_MAGIC)))
        crc = 0
        for part in parts:
            crc = crc32_combine(crc, part.crc, len(part.content))
        # One copy, by a `join`, which unlike `+` lets go of the GIL.
        return b"".join([*(part.content for part in parts), _TRAILER.pack(_TRAILER_MAGIC, crc)])


def _tables(metadata: Metadata, more_tensors: Mapping[str, TensorEntry]) -> list[tuple[bytes, list[str]]]:
    """Left out if the entries break a limit. A reader of the pickle then says which."""
    try:
        index = _index_of(metadata, more_tensors)
        return [table.encode(index), table.encode(abridged(index))]
    except (ValueError, KeyError, TypeError, AttributeError):  # a user's planner may list anything
        return []


def _index_of(metadata: Any, more_tensors: Mapping[str, TensorEntry]) -> Index:
    extents = {
        (where.fqn, where.offset): Extent(info.relative_path, info.offset, info.length)
        for where, info in metadata.storage_data.items()
    }
    tensors, objects = dict(more_tensors), {}
    for key, entry in metadata.state_dict_metadata.items():
        if not hasattr(entry, "chunks"):
            objects[key] = extents[key, None]
            continue
        chunks = dict[tuple[int, ...], Chunk]()
        for chunk in entry.chunks:
            offsets = tuple(chunk.offsets)
            if offsets not in chunks or all(chunk.sizes):  # as a reader of the pickle does
                chunks[offsets] = Chunk(offsets, tuple(chunk.sizes), extents[key, offsets])
        tensors[key] = TensorEntry(entry.properties.dtype, tuple(entry.size), chunks)
    return Index(tensors, objects, {}, None, transformed=False)


def tables_in(content: bytes) -> Tables | None:
    """Only those that a CRC covers. Call `check_trailer` first."""
    end = len(content) - _TRAILER.size - _TABLES_END.size
    if end < 0 or not content.endswith(_TABLES_MAGIC + _TRAILER_MAGIC, 0, -4):
        return None
    whole, short, _ = _TABLES_END.unpack_from(content, end)
    if whole + short > end:
        raise ValueError("its tables start before the file does")
    view = memoryview(content)
    return Tables(view[end - short - whole : end - short], view[end - short : end])


def abridged_table_reach(ending: bytes) -> int | None:
    """How far before a file's end its abridged table starts, from its last `ENDING_BYTES`."""
    if len(ending) != ENDING_BYTES or not ending.endswith(_TABLES_MAGIC + _TRAILER_MAGIC, 0, -4):
        return None
    return _TABLES_END.unpack_from(ending)[1] + ENDING_BYTES


def check_trailer(content: bytes, path: str) -> None:
    """Stock's files have no trailer, and pass."""
    body, trailer = memoryview(content)[: -_TRAILER.size], content[-_TRAILER.size :]
    if trailer.startswith(_TRAILER_MAGIC) and trailer != _TRAILER.pack(_TRAILER_MAGIC, crc32(body)):
        raise DamagedCheckpointError(f"{path} does not match its CRC-32")
