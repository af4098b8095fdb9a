"""Makes the bytes of a `.metadata` file, and checks the CRC that follows its pickle."""

import pickle
import secrets
import struct
from collections.abc import Iterable

from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta
from zlib_ng.zlib_ng import crc32

from ..errors import DamagedCheckpointError

METADATA = ".metadata"
DATA_SUFFIX = ".distcp"
# Unpickling stops at the pickle's end, so stock readers never see this.
_TRAILER_MAGIC = b"fast-ckpt crc32"
_TRAILER = struct.Struct(f"<{len(_TRAILER_MAGIC)}sI")


def new_tag() -> int:
    """Names one save's files, so that no save rewrites a file that a committed `.metadata` names."""
    return secrets.randbits(63)


def data_file_name(rank: int, file: int, tag: int) -> str:
    return f"__{rank}_{file}_{tag:016x}{DATA_SUFFIX}"


class MetadataImage:
    """A pickled `.metadata` whose file names and `save_id` can be retagged without pickling again."""

    def __init__(
        self, metadata: Metadata, locations: Iterable[tuple[MetadataIndex, object]], tag: int
    ) -> None:
        metadata.storage_data = dict(locations)
        # No checkpoint_id: stock stores a Path, which does not unpickle across Python versions.
        metadata.storage_meta = StorageMeta(save_id=f"fast-ckpt-{tag:016x}")
        if hasattr(filesystem, "CURRENT_DCP_VERSION"):
            metadata.version = filesystem.CURRENT_DCP_VERSION
        self._pickle = pickle.dumps(metadata, protocol=4)
        self._tag = tag

    def content(self, tag: int) -> bytes:
        body = self._pickle.replace(b"%016x" % self._tag, b"%016x" % tag)
        return body + _TRAILER.pack(_TRAILER_MAGIC, crc32(body))


def check_trailer(content: bytes, path: str) -> None:
    """Stock's files have no trailer, and pass."""
    body, trailer = memoryview(content)[: -_TRAILER.size], content[-_TRAILER.size :]
    if trailer.startswith(_TRAILER_MAGIC) and trailer != _TRAILER.pack(_TRAILER_MAGIC, crc32(body)):
        raise DamagedCheckpointError(f"{path} does not match its CRC-32")
