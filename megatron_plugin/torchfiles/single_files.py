"""Saves `torch.save` files. One with an earlier file's tensors shares that file's blocks, by a reflink."""

from ..engine.resources import shared_resources
from ..saving.checkpointer import Checkpointer
from ..saving.repeats import DuplicateSaves
from ..stores.posix import PosixStore
from ..timing.clock import Clock
from .torch_file import save_torch_file


class SingleFiles:
    def __init__(self, clock: Clock) -> None:
        self._checkpointer = Checkpointer(clock.config, clock, shared_resources(clock.config))
        self._repeats = DuplicateSaves(self._checkpointer.resources)

    def forget(self) -> None:
        self._repeats.forget()

    def save(self, value: object, path: str) -> None:
        store = PosixStore(path, self._checkpointer.config.timeout)
        save_torch_file(self._checkpointer, value, store, self._repeats)
