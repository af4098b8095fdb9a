"""NeMo 2's `MegatronStrategy`: a directory with Megatron's checkpoint in `weights/`."""

import os
from typing import Any

from megatron_plugin.notices import warn_once
from megatron_plugin.strategies import compat
from megatron_plugin.strategies.load import FastLoadStrategy, load_whole
from megatron_plugin.strategies.save import FastSaveStrategy

from . import nemo_hooks, stored
from .saves import Saves
from .way import Way


class MegatronIO(Way):
    sharded = True

    def __init__(self, trainer: Any, saves: Saves) -> None:
        super().__init__(trainer, saves)
        self._strategy = FastSaveStrategy(self.config)
        self._known = False

    def attach(self) -> None:
        """Nothing yet: PEFT replaces the IO object during set-up, so each save and load looks for itself."""

    def finish(self) -> None:
        self._strategy._queue.maybe_finalize_async_calls(blocking=True)

    def location(self, path: Any) -> str:
        location = super().location(path)
        # AutoResume names the inner directory.
        is_inner = os.path.basename(location) == stored.WEIGHTS and not str(path).endswith(".ckpt")
        return os.path.dirname(location) if is_inner else location

    def loader(self, original: Any, path: Any) -> Any:
        self._attach_io()
        return original

    def check(self, path: Any) -> None:
        location = self.location(path)
        weights = os.path.join(location, stored.WEIGHTS)
        directory = weights if os.path.isdir(weights) else location
        if self._known and os.path.isdir(directory) and not stored.is_zarr(directory):
            # PEFT reads adapters once training has begun, which is too late for a fallback.
            stored.check_directory(directory, required="common.pt", contents=nemo_hooks.is_adapter(path))

    def resume_path(self, location: str) -> Any:
        return nemo_hooks.resume_path(location)

    def timed_save(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        self._attach_io()
        outermost = not self.saves.current
        result = super().timed_save(original, path, *args, **kwargs)
        if outermost and not self.running:  # no training loop would commit it
            self.finish()
        return result

    def _attach_io(self) -> None:
        unknown = nemo_hooks.use_in_megatron_io(
            self.trainer.strategy, save=self._save, load=self._load, queue=self._strategy._queue
        )
        self._known = not unknown
        if unknown:
            self.leave_alone(unknown)

    def _save(
        self, sharded_state_dict: Any, checkpoint_dir: Any, sharded_strategy: Any, **options: Any
    ) -> Any:
        """Stands in for `dist_checkpointing.save`. NeMo's strategy holds the parallel-save settings."""
        with self.saves.timing(super().location(f"{os.path.dirname(checkpoint_dir)}.ckpt")) as timed:
            request = self._strategy._save_whole(
                sharded_state_dict, checkpoint_dir, sharded_strategy, timed.watch.phases, **options
            )
            if request:
                timed.watch.asynchronous = True
                request.add_finalize_fn(timed)
        return request

    def _load(
        self, sharded_state_dict: Any, checkpoint_dir: str, sharded_strategy: Any, **options: Any
    ) -> Any:
        """Stands in for `dist_checkpointing.load`."""
        ours, load = FastLoadStrategy(self.config, collective=True), load_whole
        if stored.is_zarr(checkpoint_dir):
            load = compat.dist_checkpointing.load
            warn_once(f"{checkpoint_dir} is in the zarr format; Megatron's own reader loads it, unchecked")
        elif hasattr(sharded_strategy, "base_strategy"):  # the fully parallel load
            sharded_strategy.base_strategy = ours
        else:
            sharded_strategy = ours
        loaded = load(sharded_state_dict, checkpoint_dir, sharded_strategy, **options)
        self.bytes_read += ours.nbytes
        return loaded
