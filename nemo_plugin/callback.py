"""The one thing that a NeMo user adds."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from megatron_plugin.config import FastCkptConfig
from megatron_plugin.distributed.ranks import Ranks
from megatron_plugin.engine import budget
from megatron_plugin.patching import switch_state
from megatron_plugin.patching.fit import check
from megatron_plugin.timing.clock import Clock
from megatron_plugin.trainers.lightning import hooks, loader_workers
from megatron_plugin.trainers.lightning.fsdp import Fsdp
from megatron_plugin.trainers.lightning.loggers import Loggers
from megatron_plugin.trainers.lightning.resume import Resume
from megatron_plugin.trainers.lightning.saver import Saver
from megatron_plugin.trainers.lightning.single_file import SingleFile
from megatron_plugin.util.notices import warn_once

from . import nemo_hooks


class FastCheckpointCallback(Callback):
    """Makes a trainer's saves fast, its loads verified, and logs both: `Trainer(callbacks=[...])`.

    Keyword arguments are the settings of `FastCkptConfig`. NeMo's `ModelCheckpoint` still decides what
    is saved, when, and what is removed. Everything written loads without this package.
    """

    _is_asked_for = True

    def __init__(self, **settings: Any) -> None:
        switch_state.asked |= self._is_asked_for
        self.config = FastCkptConfig(**settings)
        self._saver: Saver | None = None
        self._loggers: Loggers | None = None
        if self.config.keep:
            warn_once(
                "the keep setting is for Megatron-LM and Bridge; in NeMo, save_top_k decides what is kept"
            )
        nemo_hooks.watch_exp_manager()
        if self.config.local_dir:
            nemo_hooks.watch_auto_resume()

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no trainer."""
        return vars(self) | {"_saver": None, "_loggers": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        switch_state.asked |= self._is_asked_for  # a spawned rank gets a copy, which it has not built
        nemo_hooks.hide_from_context(trainer, FastCheckpointCallback)
        if trainer.world_size != Ranks().size:
            warn_once("the trainer's ranks are not those of torch.distributed, so the callback does nothing")
            return
        kind = _choose(trainer, pl_module)
        loader_workers.survive_preemption_signal(trainer)
        budget.assumed_local_ranks = trainer.num_devices
        if not self._saver or self._saver.trainer is not trainer:
            self._loggers = Loggers(trainer)
            self._saver = kind(trainer, Clock(self.config, self._deliver_outside_run))
        saver = self._saver
        saver.attach()
        hooks.time_saves(trainer, saver.timed_save)
        resume = Resume(saver)
        hooks.guard_loads(trainer, resume.load, resume.restore, in_strategy=saver.sharded)
        nemo_hooks.time_exports(pl_module, saver.timed_export)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._saver and trainer.checkpoint_callback:
            self._saver.reserve()

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._saver and self._loggers:
            self._saver.after_step()
            self._loggers.deliver()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._loggers:
            self._loggers.deliver_all()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._saver and self._loggers:
            self._saver.finish()
            self._loggers.deliver_all()

    def _deliver_outside_run(self) -> None:
        """After `fit`, no hook comes to pass a record on."""
        if self._loggers and self._saver and not self._saver.running:
            self._loggers.deliver_all()


class _AddedByTheSwitch(FastCheckpointCallback):
    _is_asked_for = False


def add_for_the_switch(trainer: Trainer) -> None:
    """Raises, and leaves the trainer as it is, if the callback does not fit it."""
    if not any(isinstance(callback, FastCheckpointCallback) for callback in trainer.callbacks):
        _choose(trainer, trainer.lightning_module)
        trainer.callbacks.insert(0, _AddedByTheSwitch())


def _choose(trainer: Trainer, model: LightningModule) -> type[Saver]:
    """Raises if the frameworks lack something that this trainer's saves or loads will need."""
    check("this Lightning", hooks.needs(trainer))
    check("this NeMo", nemo_hooks.needs(trainer, model))
    if nemo_hooks.is_megatron_strategy(trainer.strategy):
        from .megatron_io import MegatronIO  # NeMo 3 has no Megatron

        return MegatronIO
    if Fsdp.fits(trainer.strategy):
        check("this Lightning", hooks.needs_for_shards(trainer.strategy))
        return Fsdp
    return SingleFile if SingleFile.fits(trainer.strategy) else Saver
