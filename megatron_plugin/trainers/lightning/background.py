"""`asynchronous=on` under Lightning: what `ModelCheckpoint` does to files waits for their saves."""

import concurrent.futures
import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger
from torch.distributed.tensor import DTensor

from ...distributed.ranks import Ranks
from ...errors import describe
from ...patching.fit import inherits
from ...run.step import Step
from ...run.trainer_run import TrainerRun
from ...timing.clock import say_not_asynchronous
from ...util.notices import warn
from ...util.paths import absolute, is_url
from . import hooks

_KNOWN_PACKAGES = ("lightning.", "megatron_plugin.")
_ADAM_MOMENTS = 2


class BackgroundSaves:
    """Only a `ModelCheckpoint`'s saves are asynchronous. A script that saves by itself may read at once."""

    def __init__(self, trainer: Any, run: TrainerRun) -> None:
        self._trainer, self._run = trainer, run
        self.is_on = False
        self.is_asked = False  # for the save that is being made
        self._latest: Step | None = None
        self._removals: list[Future[None]] = []
        self._will_exist: dict[str, bool] = {}  # once what is pending is done; the same on all ranks

    def attach(self) -> bool:
        """Return whether saves can be asynchronous. All ranks call it as training starts."""
        if self._run.config.asynchronous != "on" or self._run.config.backend == "stock":
            return False
        obstacle = self._obstacle()
        if Ranks().agree(None, bool(obstacle), doing="preparing to save")[0]:
            say_not_asynchronous(self._run.config, obstacle or "another rank reads its checkpoints at once")
            return False
        for callback in self._trainer.checkpoint_callbacks:
            hooks.watch_files(callback, self._save, self._remove, self._exists)
        return True

    def bytes_per_step(self) -> int:
        nbytes = 0
        for weight in self._trainer.lightning_module.parameters():
            local = weight.to_local() if isinstance(weight, DTensor) else weight
            nbytes += local.numel() * local.element_size() * (1 + _ADAM_MOMENTS * weight.requires_grad)
        return nbytes * (1 + any(callback.save_last for callback in self._trainer.checkpoint_callbacks))

    @contextlib.contextmanager
    def step(self, location: str) -> Iterator[None]:
        """A step's second checkpoint, such as `last.ckpt`, is copied while its first is being written."""
        number, latest = self._trainer.global_step, self._latest
        follows = (
            self.is_asked and latest and latest.timed.step == number and location not in self._will_exist
        )
        is_outermost = not self._run.saving
        with self._run.step(number, location, overlaps=bool(follows)) as step:
            if is_outermost and not follows:
                self.wait()
            yield
        if is_outermost and step.timed.is_in_background:
            self._latest, self._will_exist[location] = step, True

    def wait(self) -> None:
        self._run.wait()
        concurrent.futures.wait(self._removals)
        self._latest, self._removals, self._will_exist = None, [], {}

    def before_hook(self, name: str) -> None:
        """A user's callback that has this hook may read a checkpoint in it."""
        packages = (getattr(callback, name).__module__ or "" for callback in self._trainer.callbacks)
        if self._latest and not all(package.startswith(_KNOWN_PACKAGES) for package in packages):
            with self._latest.timed.watch.blocking():
                self.wait()

    def _obstacle(self) -> str | None:
        for callback in self._trainer.checkpoint_callbacks:
            if type(callback) is not ModelCheckpoint:
                return f"{type(callback).__name__} may read a checkpoint as soon as it is saved"
            if callback.save_last == "link" or is_url(callback.dirpath or ""):
                return 'it needs a directory on a filesystem, and a save_last other than "link"'
        for logger in self._trainer.loggers:
            reads = not inherits(logger, Logger, "after_save_checkpoint")
            if reads and getattr(logger, "_log_model", type(logger).__name__ != "TensorBoardLogger"):
                return f"{type(logger).__name__} uploads a checkpoint as soon as it is saved"
        return None

    def _save(self, original: Any, *args: Any, **kwargs: Any) -> None:
        self.is_asked = self.is_on
        try:
            original(*args, **kwargs)
        finally:
            self.is_asked = False

    def _remove(self, original: Any, trainer: Any, path: Any) -> None:
        if not self._latest:
            return original(trainer, path)
        self._will_exist[absolute(path)] = False
        self._removals.append(removal := Future[None]())
        remove = functools.partial(original, trainer, path)
        self._latest.committed.add_done_callback(functools.partial(_remove_if_saved, remove, removal))

    def _exists(self, original: Any, path: Any, trainer: Any) -> bool:
        return self._will_exist.get(absolute(path), original(path, trainer))


def _remove_if_saved(remove: Callable[[], None], removal: Future[None], saved: Future[Any]) -> None:
    try:
        if not saved.exception():
            remove()
    except Exception as error:
        warn(f"could not delete an old checkpoint: {describe(error)}")
    finally:
        removal.set_result(None)
