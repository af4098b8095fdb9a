"""Makes the bytes of a `.metadata` file, and finds the tables and the CRC that follow its pickle."""

import secrets
import struct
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
# Unpickling stops at the pickle's end, so stock readers never see this.
_TRAILER_MAGIC = b"fast-ckpt crc32"
_TRAILER = struct.Struct(f"<{len(_TRAILER_MAGIC)}sI")
_TABLES_MAGIC = b"fast-ckpt tables 1"
_TABLES_END = struct.Struct(f"<2Q{len(_TABLES_MAGIC)}s")


class Tables(NamedTuple):
    whole: memoryview
    abridged: memoryview


def new_tag() -> int:
    """Names one save's files, so that no save rewrites a file that a committed `.metadata` names."""
    return secrets.randbits(63)


def data_file_name(rank: int, file: int, tag: int) -> str:
    return f"__{rank}_{file}_{tag:016x}{DATA_SUFFIX}"


class MetadataImage:
    """A `.metadata` whose file names and `save_id` can be retagged without pickling again.

    It lists what `metadata` does, at `locations`, and `more_tensors`, which are far cheaper to write.
    """

    def __init__(
        self,
        metadata: Metadata,
        locations: Iterable[tuple[MetadataIndex, object]],
        tag: int,
        more_tensors: Mapping[str, TensorEntry] | None = None,
    ) -> None:
        metadata.storage_data = dict(locations)
        # No checkpoint_id: stock stores a Path, which does not unpickle across Python versions.
        metadata.storage_meta = StorageMeta(save_id=f"fast-ckpt-{tag:016x}")
        if hasattr(filesystem, "CURRENT_DCP_VERSION"):
            metadata.version = filesystem.CURRENT_DCP_VERSION
        parts = bulk_pickle.dumps(metadata, more_tensors or {}) + _tables(metadata, more_tensors or {})
        self._between_tags = b"".join(parts).split(b"%016x" % tag)
        self._crcs = list(map(crc32, self._between_tags))

    def content(self, tag: int) -> bytes:
        mark, parts = b"%016x" % tag, self._between_tags
        mark_crc, crc = crc32(mark), self._crcs[0]
        for part, part_crc in zip(parts[1:], self._crcs[1:], strict=True):
            crc = crc32_combine(crc32_combine(crc, mark_crc, len(mark)), part_crc, len(part))
        # One copy, by a `join`, which unlike `replace` and `+` lets go of the GIL.
        return mark.join([*parts[:-1], parts[-1] + _TRAILER.pack(_TRAILER_MAGIC, crc)])


def _tables(metadata: Metadata, more_tensors: Mapping[str, TensorEntry]) -> list[bytes]:
    """Left out if the entries break a limit. A reader of the pickle then says which."""
    try:
        index = _index_of(metadata, more_tensors)
        whole, short = table.encode(index), table.encode(abridged(index))
    except (ValueError, KeyError, TypeError, AttributeError):  # a user's planner may list anything
        return []
    return [whole, short, _TABLES_END.pack(len(whole), len(short), _TABLES_MAGIC)]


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
    return Index(tensors, objects, {}, metadata.storage_meta.save_id, transformed=False)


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


def check_trailer(content: bytes, path: str) -> None:
    """Stock's files have no trailer, and pass."""
    body, trailer = memoryview(content)[: -_TRAILER.size], content[-_TRAILER.size :]
    if trailer.startswith(_TRAILER_MAGIC) and trailer != _TRAILER.pack(_TRAILER_MAGIC, crc32(body)):
        raise DamagedCheckpointError(f"{path} does not match its CRC-32")
