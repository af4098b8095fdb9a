"""What every checkpoint format answers, and the results that it gives."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from ...format.index import Index
from ...stores.base import Entry, Store

# This much of a file's end holds our `.metadata`'s CRC, stock's `save_id`, or a zip's last CRCs.
_FINGERPRINT_BYTES = 4096

Progress = Callable[[int, int], None]  # It gets the bytes that are done, and the bytes in all.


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


class ValuesRequest(NamedTuple):
    """How to read a checkpoint's values. A resume leaves them in the page cache for its load."""

    finite: bool = False  # whether to count NaNs and infinities
    progress: Progress = lambda done, total: None
    may_bypass_cache: bool = False
    # Ranks may share the work. This gets a file's path, and the rank that wrote it or else the file's number.
    is_mine: Callable[[str, int], bool] = lambda path, number: True


@dataclass
class ValueFindings:
    problems: list[Problem] = field(default_factory=list)
    unchecked: int = 0  # items without a CRC
    unchecked_files: list[str] = field(default_factory=list)  # that have no CRC at all
    nbytes: int = 0  # that were read
    nans: Counter[str] = field(default_factory=Counter)
    infinities: Counter[str] = field(default_factory=Counter)
    opaque: dict[str, str] = field(default_factory=dict)  # tensors whose values can't be looked at, and why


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

    def check_values(self, request: ValuesRequest) -> ValueFindings:
        """Read the values of a checkpoint whose structure has been checked, and add their problems."""
        values = ValueFindings()
        if self.found.kind.is_checkable:
            values = self.found.kind.read_values(self, request)
        self.problems = list(dict.fromkeys(self.problems + values.problems))
        self.unchecked += values.unchecked
        return values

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

    def read_values(self, checkup: Checkup, request: ValuesRequest) -> ValueFindings:
        """Compare with its CRC all that a check of the structure has left unread."""
        return ValueFindings()

    def tensor_files(self, found: DetectedCheckpoint) -> Sequence[str]:
        """Return the `torch.save` and safetensors files in `found.data` that are a part of it."""
        return found.torch_files

    def covered(self, found: DetectedCheckpoint) -> Sequence[str]:
        """Return the names in `found.data` that need no check of their own, beside this format's."""
        return found.torch_files

    def inner(self, found: DetectedCheckpoint) -> Sequence[str]:
        """Return the subdirectories that a resume reads, and that are checkpoints of their own."""
        return ()

    def is_evident(self, found: DetectedCheckpoint) -> bool:
        """Whether the files show that this is a checkpoint, whatever its directory is called."""
        return True

    def shows_that_save_ended(self, found: DetectedCheckpoint, directory: Store) -> bool:
        """Whether a trainer's own files show that one which `looks_unfinished` was damaged later."""
        return False

    def fingerprint(self, found: DetectedCheckpoint) -> str | None:
        """Return what tells this save from another. May raise `DamagedCheckpointError`."""
        return None

    def looks_unfinished(self, checkup: Checkup) -> bool:
        return False


def digest(store: Store, name: str) -> str:
    return f"{crc32(store.read(name, _FINGERPRINT_BYTES, tail=True)):08x}"
