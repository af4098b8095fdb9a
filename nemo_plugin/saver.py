"""How one kind of trainer strategy saves and loads. The base class serves an unknown one: it only times."""

import functools
import os
from contextlib import AbstractContextManager
from typing import Any

from megatron_plugin.distributed.ranks import Ranks
from megatron_plugin.errors import ConfigError, FastCkptError, describe
from megatron_plugin.local.refusal import refuse_tier
from megatron_plugin.runs.catalog import Catalog
from megatron_plugin.runs.namings import NemoNaming
from megatron_plugin.runs.resume import NearerTier
from megatron_plugin.saving.serving import served_store
from megatron_plugin.stores import store_at
from megatron_plugin.timing.clock import Clock
from megatron_plugin.timing.timed_save import TimedSave
from megatron_plugin.util.notices import warn_once
from megatron_plugin.util.paths import absolute, is_url

from . import nemo_hooks


class Saver:
    sharded = False  # whether all ranks take part in the strategy's own load

    def __init__(self, trainer: Any, clock: Clock) -> None:
        self.trainer, self.clock, self.config = trainer, clock, clock.config
        self.bytes_read = 0  # by our reader, on this rank
        self._catalogs: dict[str, Catalog] = {}

    @property
    def running(self) -> bool:
        return self.trainer.state.status == "running"

    @property
    def run_directory(self) -> str:
        """Empty if the trainer has no checkpoint callback."""
        return str(getattr(self.trainer.checkpoint_callback, "dirpath", None) or "")

    def catalog(self, directory: str) -> Catalog | None:
        """None without a directory, and for a URL."""
        if not directory or is_url(directory) or not (store := store_at(directory, self.config.timeout)):
            return None
        return self._catalogs.setdefault(store.path, Catalog(store, NemoNaming()))

    def attach(self) -> None:
        """Called before each `fit`, `validate`, `test` and `predict`."""
        strategy = self.trainer.strategy
        self.leave_alone(f"{type(strategy).__name__} with {type(strategy.checkpoint_io).__name__}")

    def local_tier(self) -> NearerTier | None:
        """Collective at its first use."""
        if self.config.local_dir:
            refuse_tier(
                ConfigError("local_dir needs NeMo 2's MegatronStrategy, Megatron-LM or Megatron Bridge")
            )
        return None

    def reserve(self) -> None:
        """Called before the first step, once the model is on its device."""

    def after_step(self) -> None:
        """Collective."""

    def finish(self) -> None:
        """Collective. Commits the saves that are still in flight."""

    def location(self, path: Any) -> str:
        """The file or directory that is the checkpoint."""
        if path is None:  # NVRx's local checkpoints
            return os.path.join(self.trainer.default_root_dir, "unnamed")
        name = absolute(os.path.expanduser(path))
        return name.removesuffix(".ckpt") if nemo_hooks.drops_suffix(self.trainer.strategy) else name

    def loader(self, original: Any, path: Any) -> Any:
        """What loads this path, given the framework's own method. Runs on every rank."""
        return original

    def knows(self, location: str) -> bool:
        """Whether the catalog can judge what is there. Runs on rank 0, after `loader`."""
        return False

    def needs_crcs(self, path: Any, location: str) -> bool:
        """Whether the framework's own code reads `location`, a candidate for `path`, unchecked."""
        return False

    def resume_path(self, location: str) -> Any:
        """What the trainer takes to resume from this checkpoint."""
        return location

    def timing(self, location: str, *, alone: bool = False) -> AbstractContextManager[TimedSave]:
        return self.clock.timing(self.trainer.global_step, location, ranks=Ranks(alone=alone))

    def timed_save(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        location, outer = self.location(path), self.clock.current
        with self.timing(location) as timed:
            if timed is not outer and timed.ranks.is_first:
                timed.last_steps.append(functools.partial(self._record, location))
            return original(path, *args, **kwargs)

    def timed_export(self, original: Any, model: Any, save_path: str, *args: Any, **kwargs: Any) -> Any:
        """Rank 0 writes a `.nemo` file, and the others may not come here at all."""
        if not self.trainer.is_global_zero:
            return original(model, save_path, *args, **kwargs)
        with self.timing(str(save_path), alone=True):
            return original(model, save_path, *args, **kwargs)

    def writes(self, path: Any) -> bool:
        """Whether our writer and reader serve this path."""
        if is_url(path):  # Lightning lists, renames and deletes there with a client of its own
            warn_once(
                f"{path} is a URL; under NeMo, the framework's own code saves and loads it, unchecked",
                key="url",
            )
        return not is_url(path) and served_store(path, self.config) is not None

    def leave_alone(self, what: str) -> None:
        warn_once(f"{what} is not a way of saving that fast-ckpt knows; it is left as it is, and only timed")

    def _record(self, location: str) -> None:
        """NeMo has declared the save finished by now, so a failure here only costs its place in the line."""
        try:
            catalog = self.catalog(self.run_directory)
            if catalog and self.knows(location) and (name := catalog.name_of(location)):
                catalog.record(name)
        except (OSError, FastCkptError) as error:
            warn_once(f"could not note {location} in its run's lineage: {describe(error)}", key="lineage")
