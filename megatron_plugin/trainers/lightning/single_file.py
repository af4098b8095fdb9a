"""Lightning's `.ckpt` files, which rank 0 writes."""

import os
from typing import Any

from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy

from ...distributed.ranks import Ranks
from ...patching.fit import inherits
from ...saving.repeats import DuplicateSaves
from ...saving.reserving import pin_for_sync_saves
from ...timing.clock import Clock
from . import hooks
from .saver import Saver


class SingleFile(Saver):
    def __init__(self, trainer: Any, clock: Clock) -> None:
        super().__init__(trainer, clock)
        self._repeats = DuplicateSaves(self.run.checkpointer.resources)

    @staticmethod
    def fits(strategy: Any) -> bool:
        return inherits(strategy, Strategy, "save_checkpoint") and has_stock_io(strategy)

    def attach(self) -> None:
        hooks.write_files_with(self.trainer.strategy, self._write, self._save)

    def reserve(self) -> None:
        if self.sharded or self.trainer.is_global_zero:
            pin_for_sync_saves(self.run.checkpointer, [self.trainer.lightning_module])

    def after_step(self) -> None:
        self._repeats.forget()

    def knows(self, location: str) -> bool:
        return os.path.isfile(location)

    def needs_crcs(self, path: Any, location: str) -> bool:
        return os.path.isfile(location)

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Without an agreement, a failure of rank 0 would leave the others waiting in a barrier."""
        if not self.run.saving or (ranks := Ranks()).size == 1:
            return original(*args, **kwargs)
        if not ranks.is_first:  # the record names the slowest kind of backend, which must be the writer's
            self.run.clock.phases.backend = "direct"
        ranks.on_each(lambda: original(*args, **kwargs), doing="saving a checkpoint")

    def _write(self, original: Any, checkpoint: Any, path: Any, /, *args: Any, **kwargs: Any) -> None:
        location = self.location(path)
        with self.step(location, alone=True) as step:
            has_options = any(option is not None for option in (*args, *kwargs.values()))
            if has_options:
                self.leave_alone("a save with options of its own")
            if has_options or not self.writes(path):
                return original(checkpoint, path, *args, **kwargs)
            step.save_file(checkpoint, self._repeats)


def has_stock_io(strategy: Any) -> bool:
    return inherits(strategy.checkpoint_io, TorchCheckpointIO, "save_checkpoint", "load_checkpoint")
