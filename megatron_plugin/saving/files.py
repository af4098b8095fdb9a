"""A format's part in a save: what its files are called, and how they become a checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from torch.distributed.checkpoint.metadata import StorageMeta

from ..stores.base import Store, Target

if TYPE_CHECKING:
    from .plan import Plan


class SaveSite(NamedTuple):
    """Where one save goes. Each format takes from this what it needs."""

    store: Store  # Its path is the checkpoint's, which may be that of a single file.
    rank: int = 0
    may_lack_files: bool = False  # whether each rank may save into a directory of its own
    storage_meta: StorageMeta | None = None


class SaveFiles(ABC):
    """The files of one save, as one rank sees them.

    Every rank calls `claim` and `assign_names`, and then writes `names`. On the first rank, a thread that no
    signal reaches calls `stage`, then `publish` or `discard`, and `release` unless `publish` has returned.
    """

    path: str  # of the checkpoint
    directory: Store  # which holds the data files
    names: Sequence[str] = ()  # of this rank's data files
    trailer_bytes = 0  # that `publish` has added to them

    @abstractmethod
    def claim(self, *, is_busy: bool) -> bool:
        """Announce the save, and return whether its files can do without a tag in their names.

        `is_busy` says that this process will first commit an earlier save to the same path.
        """

    @abstractmethod
    def assign_names(self, plan: "Plan", tag: int | None) -> None:
        """Set `names`. The tag is a number that all ranks share, and that no other save has."""

    def stage(self) -> None:  # noqa: B027
        """Prepare the commit while the data is being written."""

    @abstractmethod
    def publish(self, crcs: Sequence[int]) -> bool:
        """Commit, or raise with the earlier checkpoint whole. Return whether a rank's files are elsewhere.

        `crcs` are those of this rank's frames, for a format whose trailer lists them.
        """

    def discard(self, *, with_data_files: bool) -> None:  # noqa: B027
        """Undo `stage`. With `with_data_files`, also remove the files that the other ranks have written."""

    @abstractmethod
    def release(self) -> None:
        """Undo `claim`."""

    def remove_earlier(self) -> None:  # noqa: B027
        """Remove what this rank saved here before, if the first rank has committed in another directory."""

    def probe_sharing(self, earlier: Self, target: Target, *, is_written: bool) -> None:
        """Cheaply raise the error that `share` would. `FileNotFoundError` means that `earlier` is gone."""
        raise NotImplementedError

    def share(self, earlier: Self, number: int, nbytes: int) -> None:
        """Make the data file with this number from that of `earlier`, without writing its `nbytes` again."""
        raise NotImplementedError

    def sync_shared(self) -> None:  # noqa: B027
        """Make durable what `share` has made, unless `publish` will."""
