"""What the two formats of a single file share, and a save of one that is its own checkpoint."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch

from ..distributed.ranks import Ranks
from ..saving.checkpointer import Checkpointer
from ..saving.files import SaveFiles, SaveSite
from ..saving.plan import Plan, Planning
from ..saving.repeats import DuplicateSaves
from ..stores import Store
from .one_file import Ending, OneFile

_DEVICES = ("cpu", "cuda")


class FileContents(ABC):
    """One rank saves it. By default the file is committed by itself, and `place` may say otherwise."""

    grouping: str
    place: Callable[[Store, Ending], SaveFiles] = OneFile

    def __init__(self, sources: list[torch.Tensor], signature: list[object]) -> None:
        self._sources, self._signature = sources, signature

    @property
    def can_be_copied(self) -> bool:
        """False if a tensor is on a device that only the format's own library knows."""
        return all(source.device.type in _DEVICES for source in self._sources)

    @property
    def nbytes(self) -> int:
        return sum(source.nbytes for source in self._sources)

    def files(self, site: SaveSite) -> SaveFiles:
        return self.place(site.store, self._ending())

    def sources(self, plan: Plan) -> list[torch.Tensor] | None:
        return self._sources if plan.signature == self._signature else None

    @abstractmethod
    def make_plan(self, planning: Planning) -> tuple[Plan, list[torch.Tensor] | None]: ...

    @abstractmethod
    def _ending(self) -> Ending:
        """It must not hold on to any tensor."""


def save_alone(
    checkpointer: Checkpointer,
    take: Callable[[], FileContents],
    store: Store,
    repeats: DuplicateSaves | None = None,
) -> None:
    """Save the file `store.path` on this rank alone, atomically and durably."""
    started = time.monotonic()
    contents = take()  # Out here, what can't be pickled raises what it does under torch.
    checkpointer.clock.phases.plan_s += time.monotonic() - started
    checkpointer.start(lambda: contents, store, Ranks(alone=True), asynchronous=False, repeats=repeats)
