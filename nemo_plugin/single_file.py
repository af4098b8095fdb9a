"""Lightning's `.ckpt` files, which rank 0 writes."""

import os
import time
from typing import Any

from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import Strategy

from megatron_plugin import ranks
from megatron_plugin.engine.resources import shared_resources
from megatron_plugin.engine.torch_file import save_file
from megatron_plugin.errors import SaveError, describe

from . import lightning_hooks, stored
from .intercept import inherits
from .saves import note_job
from .way import Way


class SingleFile(Way):
    @staticmethod
    def fits(strategy: Any) -> bool:
        return inherits(strategy, Strategy, "save_checkpoint") and has_stock_io(strategy)

    def attach(self) -> None:
        lightning_hooks.write_files_with(self.trainer.strategy, self._write, self._save)

    def check(self, path: Any) -> None:
        if os.path.isfile(location := self.location(path)):
            stored.check_file(location)

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> None:
        """Without an agreement, a failure of rank 0 would leave the others waiting in a barrier."""
        if not self.saves.current or ranks.world_size() == 1:
            return original(*args, **kwargs)
        if ranks.rank() != 0:  # the record names the slowest kind of backend, which must be the writer's
            self.saves.current.watch.phases.backend = "direct"
        _, error = ranks.attempt(lambda: original(*args, **kwargs))
        ranks.agree(error, doing="saving a checkpoint", timeout=None)

    def _write(self, original: Any, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        location = self.location(path)
        with self.saves.timing(location, alone=True) as timed:
            if storage_options is not None or not self.writes(path):  # stock refuses any options
                return original(checkpoint, path, storage_options=storage_options)
            started, resources = time.monotonic(), shared_resources(self.config)
            try:
                job = save_file(checkpoint, location, resources)
            except OSError as error:
                raise SaveError(f"saving {location} failed: {describe(error)}") from error
            note_job(timed.watch.phases, job, started=started, ended=time.monotonic())


def has_stock_io(strategy: Any) -> bool:
    return inherits(strategy.checkpoint_io, TorchCheckpointIO, "save_checkpoint", "load_checkpoint")
