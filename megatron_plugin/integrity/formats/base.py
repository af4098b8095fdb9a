"""What every checkpoint format answers, and the results that it gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from ...format.index import Index
from ...stores.base import Entry, Store

# This much of a file's end holds our `.metadata`'s CRC, stock's `save_id`, or a zip's last CRCs.
_FINGERPRINT_BYTES = 4096


class DetectedCheckpoint(NamedTuple):
    """A checkpoint's format and files."""

    kind: "CheckpointFormat"
    data: Store  # the directory that holds, or should hold, `.metadata` or `torch_files`
    names: Mapping[str, Entry] = MappingProxyType({})  # what is in `data`, unless the checkpoint is one file
    torch_files: Sequence[str] = ()
    marker: str | None = None  # NeMo's sign that its save, or its deletion, has not ended


class Candidate(NamedTuple):
    """A file or directory whose format is sought."""

    run: Store
    name: str
    data: Store  # the directory, or its `weights/` under NeMo; for a file, `run`
    entries: Mapping[str, Entry] | None  # what is in `data`; None for a file


class CheckRequest(NamedTuple):
    """The arguments of `checkup.examine`."""

    run: Store
    name: str
    contents: bool
    untrusted: bool
    brief: bool


class Problem(NamedTuple):
    file: str
    key: str | None  # the tensor or object, where the damage belongs to one
    reason: str

    def __str__(self) -> str:
        return f"{self.key} in {self.file}: {self.reason}" if self.key else f"{self.file}: {self.reason}"


@dataclass
class Checkup:
    found: DetectedCheckpoint
    index: Index | None = None  # None if `.metadata` is unusable, and for `torch.save` files
    problems: list[Problem] = field(default_factory=list)
    unchecked: int = 0  # items without a CRC
    late_files_missing: int = 0  # how many of the problems
    doubts: list[str] = field(default_factory=list)  # what a resume may need, and the check can't vouch for

    @property
    def looks_unfinished(self) -> bool:
        """Whether all that is wrong is what a save that was killed would leave."""
        return self.found.kind.looks_unfinished(self)

    def flaw(self, *, weights_only: bool = False) -> str | None:
        """Why it can't be loaded. A checkpoint in a format that we can't check is left to its framework."""
        if self.problems and not (weights_only and self.late_files_missing == len(self.problems)):
            return str(self.problems[0])
        return (
            f"NeMo's marker {self.found.marker} says that it is not finished" if self.found.marker else None
        )


@dataclass(frozen=True)
class CheckpointFormat:
    """A way to lay a checkpoint out in files. The defaults claim nothing and judge nothing."""

    description: str  # completes "it is ..."
    is_checkable: bool = True
    caveat: str | None = None  # the damage that no check of this format can show

    def detect(self, candidate: Candidate) -> DetectedCheckpoint | None:
        """Return the checkpoint's files if it has this format, whether it is whole or not."""
        return None

    def check(self, checkup: Checkup, request: CheckRequest) -> None:
        """Add to `checkup` what is wrong."""

    def fingerprint(self, found: DetectedCheckpoint) -> str | None:
        """Return what tells this save from another. May raise `DamagedCheckpointError`."""
        return None

    def looks_unfinished(self, checkup: Checkup) -> bool:
        return False


def digest(store: Store, name: str) -> str:
    return f"{crc32(store.read(name, _FINGERPRINT_BYTES, tail=True)):08x}"
