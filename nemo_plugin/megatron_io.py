"""NeMo 2's `MegatronStrategy`: a directory with Megatron's checkpoint in `weights/`."""

import contextlib
import functools
import os
from typing import Any

from megatron_plugin.errors import FastCkptError
from megatron_plugin.format.names import NEMO_WEIGHTS
from megatron_plugin.mcore import compat
from megatron_plugin.mcore.live_state import has_optimizer, left_out, live_state, loaded_shards
from megatron_plugin.mcore.run import MegatronRun
from megatron_plugin.resume_check.parts import LiveState, Load
from megatron_plugin.run.step import Step
from megatron_plugin.timing.clock import Clock
from megatron_plugin.trainers.lightning.saver import Saver

from . import nemo_hooks


class MegatronIO(Saver):
    sharded = True
    drops_suffix = True
    run: MegatronRun

    def __init__(self, trainer: Any, clock: Clock) -> None:
        super().__init__(trainer, clock)
        self._known = False

    def _new_run(self, clock: Clock) -> MegatronRun:
        return MegatronRun(self.options, clock, repeats_steps=True)

    def attach(self) -> None:
        """Nothing yet: PEFT replaces the IO object during set-up, so each save and load looks for itself."""

    def why_no_local_tier(self) -> str | None:
        if nemo_hooks.uses_peft(self.trainer):
            return "PEFT saves only its adapters"
        return None if self._known else "it needs our writer for torch_dist"

    def reserve(self) -> None:
        self._attach_io()
        if self._known:
            model, asynchronous = [self.trainer.lightning_module], self.trainer.strategy.async_save
            self.run.prepare_for(model, with_adam=True, asynchronous=asynchronous)

    def why_no_resume_check(self) -> str | None:
        return (
            "NeMo loads PEFT's adapters once training has begun"
            if nemo_hooks.uses_peft(self.trainer)
            else None
        )

    def live_state(self, load: Load) -> LiveState:
        strategy, metadata = self.trainer.strategy, loaded_shards(load).content_metadata
        not_loaded = left_out(
            load, no_optimizer=None if strategy.ckpt_load_optimizer else "ckpt_load_optimizer"
        )
        state = {
            "state_dict": strategy.megatron_parallel.sharded_state_dict(metadata=metadata),
            "global_step": self.trainer.global_step,
        }
        if has_optimizer(not_loaded):
            state["optimizer"] = [strategy.optimizer_sharded_state_dict(metadata=metadata)]
            state["lr_schedulers"] = [
                each.scheduler.state_dict() for each in self.trainer.lr_scheduler_configs
            ]
        return live_state(load, state, not_loaded)

    def after_step(self) -> None:
        if self.run.local_save_due(number := self.trainer.global_step):
            with self.run.step(number, local=True) as step:
                # NeMo makes this directory on every rank, and would fail alone.
                step.timed.ranks.on_each(lambda: _make_weights_directory(step), doing=f"saving {step.path}")
                with nemo_hooks.batch_completed(self.trainer):
                    self.trainer.save_checkpoint(f"{step.path}.ckpt")

    def finish(self) -> None:
        self.run.wait()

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
        outermost = not self.run.saving
        result = super().timed_save(original, path, *args, **kwargs)
        if outermost and not self.running:  # no training loop would commit it
            self.finish()
        return result

    def _attach_io(self) -> None:
        unknown = nemo_hooks.use_in_megatron_io(
            self.trainer.strategy, save=self._save, load=self._load, queue=self.run.queue
        )
        self._known = not unknown
        if unknown:
            self.leave_alone(unknown)

    def _save(
        self, sharded_state_dict: Any, checkpoint_dir: Any, sharded_strategy: Any, **options: Any
    ) -> Any:
        """Stands in for `dist_checkpointing.save`. NeMo's strategy holds the parallel-save settings."""
        with self.step(super().location(f"{os.path.dirname(checkpoint_dir)}.ckpt")) as step:
            save = self.run.save_shards if self.writes(checkpoint_dir) else compat.stock_save
            request = save(sharded_state_dict, checkpoint_dir, sharded_strategy, **options)
            if step.is_local:
                with contextlib.suppress(FileNotFoundError):  # A local checkpoint is one directory.
                    os.rmdir(checkpoint_dir)
            if request:
                step.finish_with(request)
        return request

    def _load(
        self, sharded_state_dict: Any, checkpoint_dir: str, sharded_strategy: Any, **options: Any
    ) -> Any:
        """Stands in for `dist_checkpointing.load`."""
        return self.run.load_shards_or_zarr(sharded_state_dict, checkpoint_dir, sharded_strategy, **options)


def _make_weights_directory(step: Step) -> None:
    step.store.make()
    step.store.child(NEMO_WEIGHTS).make()


def _load_keeping_our_errors(original: Any, *args: Any, **kwargs: Any) -> Any:
    """NeMo turns a failed load into a bare `RuntimeError`, which would hide damage from the resume loop."""
    try:
        return original(*args, **kwargs)
    except RuntimeError as error:
        if type(error) is RuntimeError and isinstance(error.__context__, FastCkptError):
            raise error.__context__ from None
        raise
