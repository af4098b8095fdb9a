"""The callback that attaches the adapter to one `Trainer`."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from ...config import FastCkptConfig
from ...distributed.ranks import Ranks
from ...engine import budget
from ...patching.fit import check
from ...timing.clock import Clock
from ...util.notices import warn_once
from . import hooks
from .fsdp import Fsdp
from .loggers import Loggers
from .resume import Resume
from .saver import Saver
from .single_file import SingleFile

_AWAY = "_fast_ckpt_callback"


class LightningCallback(Callback):
    """`ModelCheckpoint` still decides what is saved, when, and what is removed."""

    _resume_class = Resume

    def __init__(self, **settings: Any) -> None:
        self.config = FastCkptConfig(**settings)
        self._saver: Saver | None = None
        self._loggers: Loggers | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no trainer."""
        return vars(self) | {"_saver": None, "_loggers": None}

    @classmethod
    def add_to(cls, trainer: Trainer) -> None:
        """Raises, and leaves the trainer as it is, if the callback does not fit it."""
        if not any(isinstance(callback, LightningCallback) for callback in trainer.callbacks):
            cls._choose(trainer, trainer.lightning_module)
            trainer.callbacks.insert(0, cls())

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.world_size != Ranks().size:
            warn_once("the trainer's ranks are not those of torch.distributed, so the callback does nothing")
            return
        kind = self._choose(trainer, pl_module)
        budget.assumed_local_ranks = trainer.num_devices
        if not self._saver or self._saver.trainer is not trainer:
            self._loggers = Loggers(trainer)
            self._saver = kind(trainer, Clock(self.config, self._deliver_outside_run))
        self._attach(self._saver, pl_module)
        if self.config.keep and not self._saver.options().keep:
            warn_once(
                "the keep setting does nothing in NeMo, and needs save_top_k=-1 in Lightning; "
                "save_top_k decides what is kept"
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._saver and trainer.checkpoint_callback:
            self._saver.reserve()

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        if self._saver and self._loggers:
            self._saver.after_step()
            self._loggers.deliver()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._saver:
            self._saver.before_hook("on_train_epoch_end")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._saver:
            self._saver.before_hook("on_validation_end")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._saver:
            self._saver.after_training()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._loggers:
            self._loggers.deliver_all()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._saver and self._loggers:
            self._saver.finish()
            self._loggers.deliver_all()

    @classmethod
    def _choose(cls, trainer: Trainer, model: LightningModule) -> type[Saver]:
        """Raises if the framework lacks something that this trainer's saves or loads will need."""
        check("this Lightning", hooks.needs(trainer))
        if Fsdp.fits(trainer.strategy):
            check("this Lightning", hooks.needs_for_shards(trainer.strategy))
            return Fsdp
        return SingleFile if SingleFile.fits(trainer.strategy) else Saver

    def _attach(self, saver: Saver, model: LightningModule) -> None:
        saver.attach()
        hooks.time_saves(saver.trainer, saver.timed_save)
        resume = self._resume_class(saver)
        hooks.guard_loads(saver.trainer, resume.load, resume.restore, in_strategy=saver.sharded)
        if self.config.check_resume and saver.trainer.state.fn == "fit":
            if reason := saver.why_no_resume_check():
                saver.run.cannot_check_resume(reason)
            elif not hasattr(saver.trainer.fit_loop, "on_run_start"):
                saver.run.cannot_check_resume("this Lightning's loop has no on_run_start")
            else:
                hooks.before_first_step(saver.trainer, lambda: saver.run.check_resume(saver.live_state))

    def _deliver_outside_run(self) -> None:
        """After `fit`, no hook comes to pass a record on."""
        if self._loggers and self._saver and not self._saver.running:
            self._loggers.deliver_all()


class VisitingCallback(LightningCallback):
    """The switch's. Between runs it leaves `trainer.callbacks`, where scripts find theirs by position."""

    @classmethod
    def add_to(cls, trainer: Trainer) -> None:
        if earlier := vars(trainer).pop(_AWAY, None):
            trainer.callbacks.insert(0, earlier)
        super().add_to(trainer)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        # Lightning is going through the list, so this makes another.
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]
        setattr(trainer, _AWAY, self)
