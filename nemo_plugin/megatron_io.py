"""NeMo 2's `MegatronStrategy`: a directory with Megatron's checkpoint in `weights/`."""

import contextlib
import functools
import os
from typing import Any

from megatron_plugin.errors import FastCkptError
from megatron_plugin.format.names import NEMO_WEIGHTS
from megatron_plugin.integrity.kinds import says_zarr
from megatron_plugin.local.save import LocalSave
from megatron_plugin.local.tier import LocalTier, start_tier
from megatron_plugin.mcore import compat
from megatron_plugin.mcore.checkpointer import MegatronCheckpointer
from megatron_plugin.mcore.estimate import expected_bytes
from megatron_plugin.saving.repeats import Repeats
from megatron_plugin.saving.reserving import reserve_for
from megatron_plugin.stores import store_at
from megatron_plugin.timing.clock import Clock
from megatron_plugin.util.notices import warn_once

from . import nemo_hooks
from .saver import Saver


class MegatronIO(Saver):
    sharded = True

    def __init__(self, trainer: Any, clock: Clock) -> None:
        super().__init__(trainer, clock)
        self._checkpointer = MegatronCheckpointer(self.config, clock)
        self._repeats = self._checkpointer.repeats = Repeats(self._checkpointer.resources)
        self._known = False
        self._local: LocalSave | None = None  # while the save that NeMo is making is a local one

    def attach(self) -> None:
        """Nothing yet: PEFT replaces the IO object during set-up, so each save and load looks for itself."""

    def local_tier(self) -> LocalTier | None:
        return self._tier if self.config.local_dir else None

    @functools.cached_property
    def _tier(self) -> LocalTier | None:
        self._attach_io()
        is_plain = self._known and self.config.backend != "stock" and not nemo_hooks.uses_peft(self.trainer)
        run = self.catalog(self.run_directory)
        if tier := start_tier(self._checkpointer, run, writes_shards=is_plain, last_step=self._last_step):
            tier.expect(expected_bytes([self.trainer.lightning_module], with_adam=True))
        return tier

    def _last_step(self) -> int | None:
        return self.trainer.max_steps if self.trainer.max_steps >= 0 else None

    def reserve(self) -> None:
        self._attach_io()
        if self._known:
            model, asynchronous = [self.trainer.lightning_module], self.trainer.strategy.async_save
            nbytes = expected_bytes(model, with_adam=True)
            reserve_for(self._checkpointer, model, nbytes, asynchronous=asynchronous)

    def after_step(self) -> None:
        self._repeats.forget()
        tier = self.local_tier()
        self._local = local = tier.save_at(self.trainer.global_step) if tier else None
        if not local:
            return
        try:
            with self.clock.timing(
                self.trainer.global_step, local.store.path, run_directory=self.run_directory
            ) as timed:
                local.watch(timed)
                with timed.surviving():
                    # NeMo makes this directory on every rank, and would fail alone.
                    timed.ranks.on_each(lambda: _make_weights_directory(local), doing=f"saving {timed.path}")
                    self.trainer.save_checkpoint(f"{local.store.path}.ckpt")
        finally:
            self._local = None

    def finish(self) -> None:
        self._repeats.forget()
        self._checkpointer.poll(blocking=True)

    def location(self, path: Any) -> str:
        location = super().location(path)
        # AutoResume names the inner directory.
        is_inner = os.path.basename(location) == NEMO_WEIGHTS and not str(path).endswith(".ckpt")
        return os.path.dirname(location) if is_inner else location

    def loader(self, original: Any, path: Any) -> Any:
        self._attach_io()
        return functools.partial(_load_keeping_our_errors, original)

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
        if (local := self._local) and (timed := self.clock.current):
            request = local.write(sharded_state_dict, checkpoint_dir, sharded_strategy, **options)
            with contextlib.suppress(FileNotFoundError):  # a local checkpoint is one directory
                os.rmdir(checkpoint_dir)
            if request:
                request.add_finalize_fn(local.commit)
                timed.conclude_with(request)
            else:
                local.commit()
            return request
        with self.timing(super().location(f"{os.path.dirname(checkpoint_dir)}.ckpt")) as timed:
            save = self._checkpointer.save if self.writes(checkpoint_dir) else compat.stock_save
            request = save(sharded_state_dict, checkpoint_dir, sharded_strategy, **options)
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


def _make_weights_directory(local: LocalSave) -> None:
    local.store.make()
    local.store.child(NEMO_WEIGHTS).make()


def _load_keeping_our_errors(original: Any, *args: Any, **kwargs: Any) -> Any:
    """NeMo turns a failed load into a bare `RuntimeError`, which would hide damage from the resume loop."""
    try:
        return original(*args, **kwargs)
    except RuntimeError as error:
        if type(error) is RuntimeError and isinstance(error.__context__, FastCkptError):
            raise error.__context__ from None
        raise
