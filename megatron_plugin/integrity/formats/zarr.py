"""Megatron's zarr format, which has no checksums and which we don't read."""

from ...errors import DamagedCheckpointError
from ...format.metadata import METADATA
from ...format.names import COMMON_FILE, FORMAT_FILE
from ...stores import Store
from .base import Candidate, CheckpointFormat, DetectedCheckpoint, digest
from .dcp import backend_of


class _Zarr(CheckpointFormat):
    def detect(self, candidate: Candidate) -> DetectedCheckpoint | None:
        entries = candidate.entries or {}
        is_zarr = METADATA not in entries and FORMAT_FILE in entries and says_zarr(candidate.data)
        return DetectedCheckpoint(self, candidate.data, entries) if is_zarr else None

    def fingerprint(self, found: DetectedCheckpoint) -> str:
        return digest(found.data, COMMON_FILE)


ZARR = _Zarr("in Megatron's zarr format", is_checkable=False)


def says_zarr(store: Store) -> bool:
    try:
        return backend_of(store) == "zarr"
    except DamagedCheckpointError:
        return False
