"""NeMo 2's `MegatronStrategy`: a directory with Megatron's checkpoint in `weights/`."""

import os
from typing import Any

from megatron_plugin.format.names import NEMO_WEIGHTS
from megatron_plugin.notices import warn_once
from megatron_plugin.runs.kinds import says_zarr
from megatron_plugin.stores import store_at
from megatron_plugin.strategies import compat
from megatron_plugin.strategies.megatron_checkpointer import MegatronCheckpointer
from megatron_plugin.timing.clock import Clock

from . import nemo_hooks
from .saver import Saver


class MegatronIO(Saver):
    sharded = True

    def __init__(self, trainer: Any, clock: Clock) -> None:
        super().__init__(trainer, clock)
        self._checkpointer = MegatronCheckpointer(self.config, clock)
        self._known = False

    def attach(self) -> None:
        """Nothing yet: PEFT replaces the IO object during set-up, so each save and load looks for itself."""

    def finish(self) -> None:
        self._checkpointer.poll(blocking=True)

    def location(self, path: Any) -> str:
        location = super().location(path)
        # AutoResume names the inner directory.
        is_inner = os.path.basename(location) == NEMO_WEIGHTS and not str(path).endswith(".ckpt")
        return os.path.dirname(location) if is_inner else location

    def loader(self, original: Any, path: Any) -> Any:
        self._attach_io()
        return original

    def knows(self, location: str) -> bool:
        return self._known and os.path.isdir(location)

    def needs_crcs(self, path: Any, location: str) -> bool:
        """PEFT reads adapters once training has begun, which is too late for a fallback."""
        return nemo_hooks.is_adapter(path)

    def resume_path(self, location: str) -> Any:
        return nemo_hooks.resume_path(location)

    def timed_save(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        self._attach_io()
        outermost = not self.clock.current
        result = super().timed_save(original, path, *args, **kwargs)
        if outermost and not self.running:  # no training loop would commit it
            self.finish()
        return result

    def _attach_io(self) -> None:
        unknown = nemo_hooks.use_in_megatron_io(
            self.trainer.strategy, save=self._save, load=self._load, queue=self._checkpointer.queue
        )
        self._known = not unknown
        if unknown:
            self.leave_alone(unknown)

    def _save(
        self, sharded_state_dict: Any, checkpoint_dir: Any, sharded_strategy: Any, **options: Any
    ) -> Any:
        """Stands in for `dist_checkpointing.save`. NeMo's strategy holds the parallel-save settings."""
        with self.timing(super().location(f"{os.path.dirname(checkpoint_dir)}.ckpt")) as timed:
            request = self._checkpointer.save(sharded_state_dict, checkpoint_dir, sharded_strategy, **options)
            if request:
                timed.conclude_with(request)
        return request

    def _load(
        self, sharded_state_dict: Any, checkpoint_dir: str, sharded_strategy: Any, **options: Any
    ) -> Any:
        """Stands in for `dist_checkpointing.load`."""
        if (store := store_at(checkpoint_dir, self.config.timeout)) and says_zarr(store):
            warn_once(f"{checkpoint_dir} is in the zarr format; Megatron's own reader loads it, unchecked")
            return compat.stock_load(sharded_state_dict, checkpoint_dir, sharded_strategy, **options)
        self._checkpointer.bytes_read = 0
        loaded = self._checkpointer.load(sharded_state_dict, checkpoint_dir, sharded_strategy, **options)
        self.bytes_read += self._checkpointer.bytes_read
        return loaded
