"""What marks a local checkpoint as whole, and ties it to one line of one run."""

import json
from collections.abc import Collection
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from ..errors import DamagedCheckpointError, LoadError
from ..format.trackers import Position
from ..stores import Store

MANIFEST = "fast_ckpt_manifest.json"
# These start the names of empty files in a step's directory, and end in a job's random number.
MARK_PREFIX = "fast_ckpt_saved_by_"
FAILED_LOAD_PREFIX = "fast_ckpt_failed_to_load_"
_MAX_MANIFEST_BYTES = 256 << 20


class Manifest(NamedTuple):
    step: int
    token: str
    base: str | None  # the shared checkpoint that it continues
    base_mark: str | None
    data_files: list[str]
    small_files: dict[str, int]  # each one's CRC-32

    @property
    def name(self) -> str:
        return Position(self.step).name

    @property
    def mark(self) -> str | None:
        """Every node that took part in this save has that file. Earlier releases made none."""
        return next((name for name in self.small_files if name.startswith(MARK_PREFIX)), None)

    def is_among(self, files: Collection[str]) -> bool:
        """Whether a node's files are of this save. Another save of the step may have the same names."""
        return not self.mark or self.mark in files

    def content(self) -> bytes:
        body = json.dumps(self._asdict())
        return json.dumps({"format": 1, "crc32": crc32(body.encode()), "checkpoint": self._asdict()}).encode()


def read_manifest(store: Store) -> Manifest | None:
    """None if it is missing or damaged."""
    try:
        document = json.loads(store.read(MANIFEST, _MAX_MANIFEST_BYTES))
        is_whole = document["format"] == 1 and document["crc32"] == crc32(
            json.dumps(document["checkpoint"]).encode()
        )
        return Manifest(**document["checkpoint"]) if is_whole else None
    except (DamagedCheckpointError, LoadError, ValueError, LookupError, TypeError, RecursionError):
        return None


def crc_of(store: Store, name: str) -> int | None:
    try:
        return crc32(store.read(name, store.size(name)))
    except (DamagedCheckpointError, LoadError):
        return None
