"""What a store promises. tests/stores/test_contract.py holds every kind to it."""

import enum
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Mapping
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from ..errors import DamagedCheckpointError
from ..format.archive import Archive
from ..format.index import MAX_METADATA_BYTES
from ..format.metadata import METADATA

# In a checkpoint that was retired where it lies. A later commit there removes it as a leftover.
DELETING = ".deleting.fast-ckpt-tmp"
CLAIM_SUFFIX = ".claim.fast-ckpt-tmp"
# S3 and GCS take parts of 5 MiB or more, and this many for one object.
_PART_BYTES, _MAX_PARTS = 8 << 20, 10_000


class Storage(enum.Enum):
    LOCAL = enum.auto()
    NETWORK = enum.auto()
    MEMORY = enum.auto()
    PEER = enum.auto()  # another node of the job
    OBJECT = enum.auto()  # a bucket
    UNKNOWN = enum.auto()  # FUSE too: it may accept a write out of order and lose it


class Target(NamedTuple):
    """How a store wants to be written."""

    backend: str  # direct, buffered or object
    storage: Storage
    requests: int = 16  # parts of one object that are sent at once

    @property
    def in_order(self) -> bool:
        return self.backend != "direct"

    def part_size(self, file_size: int) -> int:
        """How much of a file the store gathers before it sends any. Zero if it keeps no block."""
        return max(_PART_BYTES, -(-file_size // _MAX_PARTS)) if self.storage is Storage.OBJECT else 0


class Entry(NamedTuple):
    is_directory: bool
    is_link: bool


class Output(Protocol):
    """A new file. Threads may write to it at once, unless the target wants its blocks in order."""

    def write(self, content: bytes | memoryview, offset: int) -> None: ...

    def finish(self) -> None:
        """Make it durable."""

    def abandon(self) -> None: ...


class BorrowingOutput(Output, Protocol):
    """Of a target with parts. Its `write` copies."""

    def lend(self, content: memoryview, release: Callable[[], object]) -> None:
        """Write without a copy. `content` must not change until `release` is called, as it always is."""


class Destination(Protocol):
    """All that writing a snapshot needs of a store."""

    def path_of(self, name: str) -> str: ...

    def create(self, name: str, size: int, target: Target) -> Output: ...

    def remove(self, name: str) -> None: ...


class Input(Protocol):
    size: int

    def check_holds(self, offset: int, length: int) -> None: ...

    def read(self, offset: int, count: int) -> memoryview: ...

    def read_block(self, memory: memoryview, offset: int, count: int) -> memoryview:
        """Read into page-aligned `memory`, from `offset % PAGE` on. It may be filled to the next page."""

    def stop_reading_ahead(self) -> None:
        """Say that what follows a read is not wanted, unless it is read too."""

    def archive(self, offset: int, length: int) -> Archive: ...

    def close(self) -> None: ...


class Commit(Protocol):
    """Turns durable data files into a checkpoint, in one step."""

    def stage(self) -> None:
        """Prepare. May run while the data is being written."""

    def publish(self, *, may_lack_files: bool = False) -> bool:
        """Commit, or raise with the earlier checkpoint whole. Then remove what other saves left.

        Returns whether other ranks' files are elsewhere, which is an error unless `may_lack_files`.
        """

    def discard(self) -> None:
        """Undo `stage`."""


class Store(ABC):
    """One directory. A name is relative to it.

    When reading, a missing or short file is `DamagedCheckpointError`, and any other failure `LoadError`.
    When writing, a failure is `OSError`. A call that gets no answer fails after `timeout`, but for those
    of `Output`, `Input` and `Commit`, whose threads are watched by whoever drives them.
    """

    path: str
    timeout: float | None
    takes_claims = False

    def path_of(self, name: str) -> str:
        return os.path.join(self.path, name)

    def read_metadata(self) -> bytes:
        if (size := self.size(METADATA)) > MAX_METADATA_BYTES:
            limit = f"the limit of {MAX_METADATA_BYTES >> 30} GiB"
            raise DamagedCheckpointError(f"{self.path_of(METADATA)} has {size} bytes, and exceeds {limit}")
        return self.read(METADATA, MAX_METADATA_BYTES)

    def link(self, name: str, source: "Store", source_name: str) -> bool:
        """Give a finished file of `source` a second name here, unsynced. False if it has no such links."""
        return False

    def claim(self, name: str) -> bool:
        """Announce a save by an empty file, and say whether it is the first and only one here.

        Then its data files may have names that other saves use too. Any other save's commit removes the
        claim, which tells this save that it has lost.
        """
        raise NotImplementedError

    @abstractmethod
    def child(self, name: str) -> "Store": ...

    @abstractmethod
    def identity(self) -> str:
        """The same under every path that leads here."""

    @abstractmethod
    def storage(self) -> Storage: ...

    @abstractmethod
    def entries(self) -> dict[str, Entry] | None:
        """None if there is no such directory."""

    @abstractmethod
    def exists(self, name: str) -> bool: ...

    @abstractmethod
    def size(self, name: str) -> int: ...

    @abstractmethod
    def read(self, name: str, limit: int, *, tail: bool = False) -> bytes:
        """The first `limit` bytes at most, or the last."""

    @abstractmethod
    def open(self, name: str, *, uncached: bool = False) -> Input: ...

    @abstractmethod
    def make(self) -> Hashable:
        """Create the directory if need be. Stores that return the same value take the same `target`."""

    @abstractmethod
    def target(self, backend: str) -> Target:
        """What the `backend` setting comes to here. May write to find out."""

    @abstractmethod
    def create(self, name: str, size: int, target: Target) -> Output: ...

    @abstractmethod
    def commit(
        self, contents: Mapping[str, bytes | None], data_files: Collection[str], own_files: Collection[str]
    ) -> Commit:
        """`contents` has `.metadata` and its companions, with None for one that must not exist.

        `data_files` are all ranks' files, and `own_files` those that this process writes, with its claim.
        """

    @abstractmethod
    def write(self, name: str, content: bytes) -> None:
        """Durably. After a crash at any instant, the file has its old content or the new."""

    def append(self, name: str, content: bytes) -> None:
        """For a small file."""
        self.write(name, (self.read(name, self.size(name)) if self.exists(name) else b"") + content)

    @abstractmethod
    def rename(self, name: str, new_name: str) -> None:
        """Make a file durable under its new name."""

    @abstractmethod
    def sync(self) -> None:
        """Make durable what other code wrote here."""

    @abstractmethod
    def locked(self) -> AbstractContextManager[None]:
        """Keeps other jobs out for a moment. A holder that is killed blocks nobody."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Best effort, for a file that nothing refers to."""

    @abstractmethod
    def retire(self, name: str) -> None:
        """Quickly end a checkpoint's existence, so that a crash leaves nothing that looks whole."""

    @abstractmethod
    def reclaim(self) -> list[OSError]:
        """Free the space of all that was retired here. Returns what went wrong."""
