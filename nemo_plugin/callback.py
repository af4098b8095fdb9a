"""The one thing that a NeMo user adds."""

import functools
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from megatron_plugin.distributed.ranks import Ranks
from megatron_plugin.patching import switch_state
from megatron_plugin.patching.fit import check
from megatron_plugin.trainers.lightning import loader_workers
from megatron_plugin.trainers.lightning.callback import LightningCallback
from megatron_plugin.trainers.lightning.fsdp import Fsdp, LinkingFsdp
from megatron_plugin.trainers.lightning.saver import Saver

from . import nemo_hooks
from .resume import NemoResume


class FastCheckpointCallback(LightningCallback):
    """Makes a NeMo or Lightning trainer's saves fast and its loads checked, and logs both.

    NeMo's `ModelCheckpoint` still decides what is saved and what is removed. Every checkpoint loads without
    this package. A failed save raises `SaveError` on every rank, and leaves NeMo's `-unfinished` marker and
    the earlier checkpoints in place. In NeMo 3, add the callback before you call `exp_manager`.

    Args:
        **settings: Those of `FastCkptConfig`, such as `writers` and `fallback`.

    Example:
        trainer = Trainer(callbacks=[FastCheckpointCallback(writers=8)])
    """

    _is_asked_for = True
    _resume_class = NemoResume

    def __init__(self, **settings: Any) -> None:
        switch_state.asked |= self._is_asked_for
        super().__init__(**settings)
        nemo_hooks.watch_exp_manager()
        if self.config.local_dir:
            nemo_hooks.watch_auto_resume()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        switch_state.asked |= self._is_asked_for  # A spawned rank gets a copy, which it has not built.
        nemo_hooks.hide_from_context(trainer, FastCheckpointCallback)
        super().setup(trainer, pl_module, stage)

    @classmethod
    def _choose(cls, trainer: Trainer, model: LightningModule) -> type[Saver]:
        kind = super()._choose(trainer, model)
        check("this NeMo", nemo_hooks.needs(trainer, model))
        if nemo_hooks.is_megatron_strategy(trainer.strategy):
            from .megatron_io import MegatronIO  # NeMo 3 has no Megatron.

            return MegatronIO
        if kind is Saver and nemo_hooks.drops_suffix(trainer.strategy):
            return _OtherNemoStrategy
        return LinkingFsdp if kind is Fsdp else kind

    def _attach(self, saver: Saver, model: LightningModule) -> None:
        loader_workers.survive_preemption_signal(saver.trainer)
        super()._attach(saver, model)
        nemo_hooks.time_exports(model, functools.partial(_timed_export, saver))


class AddedByTheSwitch(FastCheckpointCallback):
    _is_asked_for = False


class _OtherNemoStrategy(Saver):
    drops_suffix = True


def _timed_export(saver: Saver, original: Any, model: Any, save_path: str, *args: Any, **kwargs: Any) -> Any:
    """Rank 0 writes a `.nemo` file, and the others may not come here at all."""
    if not saver.trainer.is_global_zero:
        return original(model, save_path, *args, **kwargs)
    with saver.run.clock.timing(saver.trainer.global_step, str(save_path), ranks=Ranks(alone=True)):
        return original(model, save_path, *args, **kwargs)
