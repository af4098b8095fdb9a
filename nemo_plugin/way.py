"""A way in which a trainer saves. The base class serves one that we don't know: it only times."""

import os
from typing import Any

from megatron_plugin.notices import warn_once
from megatron_plugin.stores.filesystems import is_url

from . import nemo_hooks
from .saves import Saves


class Way:
    sharded = False  # whether all ranks take part in the strategy's own load

    def __init__(self, trainer: Any, saves: Saves) -> None:
        self.trainer, self.saves, self.config = trainer, saves, saves.config
        self.bytes_read = 0  # by our reader, on this rank

    @property
    def running(self) -> bool:
        return self.trainer.state.status == "running"

    def attach(self) -> None:
        """Called before each `fit`, `validate`, `test` and `predict`."""
        strategy = self.trainer.strategy
        self.leave_alone(f"{type(strategy).__name__} with {type(strategy.checkpoint_io).__name__}")

    def finish(self) -> None:
        """Collective. Commits the saves that are still in flight."""

    def location(self, path: Any) -> str:
        """The file or directory that is the checkpoint."""
        if path is None:  # NVRx's local checkpoints
            return os.path.join(self.trainer.default_root_dir, "unnamed")
        name = str(path) if is_url(str(path)) else os.path.abspath(os.path.expanduser(path))
        return name.removesuffix(".ckpt") if nemo_hooks.drops_suffix(self.trainer.strategy) else name

    def loader(self, original: Any, path: Any) -> Any:
        """What loads this path, given the framework's own method. Runs on every rank, before `check`."""
        return original

    def check(self, path: Any) -> None:
        """Raise `DamagedCheckpointError` for what the load itself would not notice. Runs on rank 0."""

    def resume_path(self, location: str) -> Any:
        """What the trainer takes to resume from this checkpoint."""
        return location

    def timed_save(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        with self.saves.timing(self.location(path)):
            return original(path, *args, **kwargs)

    def writes(self, path: Any) -> bool:
        """Whether our writer and reader serve this path."""
        if is_url(str(path)):
            warn_once(f"{path} is a URL; the framework's own code saves and loads it", key="url")
            return False
        return self.config.backend != "stock"

    def leave_alone(self, what: str) -> None:
        warn_once(f"{what} is not a way of saving that fast-ckpt knows; it is left as it is, and only timed")
