"""Lightning's `.ckpt` files, which rank 0 writes."""

import os
import zipfile
from typing import Any

from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy

from ...distributed.ranks import Ranks
from ...patching.fit import inherits
from ...saving.repeats import DuplicateSaves
from ...saving.reserving import pin_for_sync_saves
from ...timing.clock import Clock
from . import hooks
from .background import BackgroundSaves
from .saver import Saver


class SingleFile(Saver):
    def __init__(self, trainer: Any, clock: Clock) -> None:
        super().__init__(trainer, clock)
        self._repeats = DuplicateSaves(self.run.checkpointer.resources)
        self._background = BackgroundSaves(trainer, self.run)

    @staticmethod
    def fits(strategy: Any) -> bool:
        return inherits(strategy, Strategy, "save_checkpoint") and has_stock_io(strategy)

    def attach(self) -> None:
        hooks.write_files_with(self.trainer.strategy, self._write, self._save)

    def keep(self) -> int | None:
        """`last.ckpt` repeats a step, and so does not count."""
        callback = hooks.only_model_checkpoint(self.trainer)
        if not self.config.keep or not callback or callback.save_top_k != -1 or callback.monitor:
            return None
        return self.config.keep + (callback.save_last is True)

    def reserve(self) -> None:
        model, self._background.is_on = self.trainer.lightning_module, self._background.attach()
        if not (self.sharded or self.trainer.is_global_zero):
            return
        if self._background.is_on:
            self.run.reserve([model], self._background.bytes_per_step())
        else:
            pin_for_sync_saves(self.run.checkpointer, [model])

    def why_no_resume_check(self) -> str | None:
        return None

    def before_hook(self, name: str) -> None:
        self._background.before_hook(name)

    def after_training(self) -> None:
        self._background.is_on = False
        self._background.wait()

    def finish(self) -> None:
        self.after_training()
        self.run.directory.wait_for_deletions()

    def timed_save(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        with self._background.step(self.location(path)):
            return original(path, *args, **kwargs)

    def after_step(self) -> None:
        self._repeats.forget()

    def knows(self, location: str) -> bool:
        return os.path.isfile(location)

    def needs_crcs(self, path: Any, location: str) -> bool:
        return os.path.isfile(location) and not self._reads(location)

    def loader(self, original: Any, path: Any) -> Any:
        def load(path: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._reads(location := self.location(path)):
                return original(path, *args, **kwargs)
            files = self.run.check_files(location, is_kept=lambda file: True)
            with hooks.reading_files_with(self.trainer.strategy, files.torch_load):
                return original(path, *args, **kwargs)

        return load

    def _reads(self, location: str) -> bool:
        """With more ranks, the first one checks the file, and all then read it from the page cache."""
        is_alone = Ranks().size == 1 and not self.sharded and self.config.backend != "stock"
        return (
            is_alone
            and location.endswith(".ckpt")
            and os.path.isfile(location)
            and zipfile.is_zipfile(location)
        )

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Without an agreement, a failure of rank 0 would leave the others waiting in a barrier."""
        if not (step := self.run.saving):
            return original(*args, **kwargs)
        if self._background.is_asked:  # All ranks take part, whichever of them writes.
            step.commit_in_background()
        if (ranks := Ranks()).size == 1:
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
            if not step.save_file(checkpoint, self._repeats, asynchronous=self._background.is_asked):
                self.leave_alone("a save from this kind of device")
                original(checkpoint, path, *args, **kwargs)


def has_stock_io(strategy: Any) -> bool:
    return inherits(strategy.checkpoint_io, TorchCheckpointIO, "save_checkpoint", "load_checkpoint")
