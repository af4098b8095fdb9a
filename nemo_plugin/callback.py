"""The one thing that a NeMo user adds."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from megatron_plugin import ranks
from megatron_plugin.config import FastCkptConfig
from megatron_plugin.notices import warn_once

from . import lightning_hooks, nemo_hooks
from .fsdp import Fsdp
from .loggers import Loggers
from .resume import Resume
from .saves import Saves
from .single_file import SingleFile
from .way import Way


class FastCheckpointCallback(Callback):
    """Makes a trainer's saves fast, its loads verified, and logs both: `Trainer(callbacks=[...])`.

    Keyword arguments are the settings of `FastCkptConfig`. NeMo's `ModelCheckpoint` still decides what
    is saved, when, and what is removed. Everything written loads without this package.
    """

    def __init__(self, **settings: Any) -> None:
        self.config = FastCkptConfig(**settings)
        self._way: Way | None = None
        self._loggers: Loggers | None = None
        if self.config.keep:
            warn_once("the keep setting is for Megatron-LM only; in NeMo, save_top_k decides what is kept")
        nemo_hooks.watch_exp_manager()

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no trainer."""
        return vars(self) | {"_way": None, "_loggers": None}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        nemo_hooks.hide_from_context(trainer, FastCheckpointCallback)
        if trainer.world_size != ranks.world_size():
            warn_once("the trainer's ranks are not those of torch.distributed, so the callback does nothing")
            return
        if not self._way or self._way.trainer is not trainer:
            self._loggers = Loggers(trainer)
            self._way = _choose(trainer)(trainer, Saves(trainer, self.config, self._deliver_outside_run))
        way = self._way
        way.attach()
        lightning_hooks.time_saves(trainer, way.timed_save)
        resume = Resume(way)
        lightning_hooks.guard_loads(trainer, resume.load, resume.restore, in_strategy=way.sharded)
        nemo_hooks.time_exports(pl_module, way.saves.timed_export)

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._loggers:
            self._loggers.deliver()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._loggers:
            self._loggers.deliver_all()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._way and self._loggers:
            self._way.finish()
            self._loggers.deliver_all()

    def _deliver_outside_run(self) -> None:
        """After `fit`, no hook comes to pass a record on."""
        if self._loggers and self._way and not self._way.running:
            self._loggers.deliver_all()


def _choose(trainer: Trainer) -> type[Way]:
    if nemo_hooks.is_megatron_strategy(trainer.strategy):
        from .megatron_io import MegatronIO  # NeMo 3 has no Megatron

        return MegatronIO
    return next((way for way in (Fsdp, SingleFile) if way.fits(trainer.strategy)), Way)
