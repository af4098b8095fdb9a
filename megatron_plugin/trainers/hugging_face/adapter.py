"""Tells a `TrainerRun` where and when one of Hugging Face's trainers saves and loads."""

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ...distributed.ranks import Ranks
from ...engine.resources import shared_resources
from ...patching.rebind import Overlay, rebound
from ...run.directory import RunOptions
from ...run.file_step import FileStep, Returns
from ...run.trainer_run import TrainerRun
from ...runs.namings import StepNaming
from ...runs.steps import step_named
from ...timing.clock import Clock
from ...timing.reporter import reporter
from ...util.notices import warn_once
from ...util.paths import absolute
from ..shared import already_checked, when_to_return
from . import live_state
from .latest import forget_answers
from .loads import TrainerLoads
from .readers import first_reader, is_known

# Each takes the checkpoint's directory first.
WRITERS = ("save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
_NAMING = StepNaming("checkpoint-")
_ADAM_MOMENTS = 2


class TrainerAdapter:
    """Each public method stands in for one of the Trainer's, which it gets as `original`."""

    def __init__(self, trainer: Any, clock: Clock) -> None:
        self._best_steps: set[int | None] = set()
        self._options = self._options_of(trainer, trainer.args.output_dir)
        self.run = TrainerRun(lambda: self._options, clock, shared_resources(clock.config))
        self._until_callbacks_end: contextlib.ExitStack | None = None  # while the loop may save
        self._has_saved = False
        self.loads = TrainerLoads(self.run)

    def train(
        self, original: Any, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        self.run.wait()
        self._options = self._options_of(trainer, trainer.args.output_dir)
        reporter.hold_events()  # The Trainer starts its W&B run after the load.
        checkpoint = self.loads.choose(trainer, resume_from_checkpoint, self._options)
        if self.run.config.check_resume and (reason := live_state.why_not(trainer)):
            self.run.cannot_check_resume(reason)
        forget_answers()
        self._prepare(trainer)
        with already_checked(checkpoint if isinstance(checkpoint, str) else None):
            result = original(trainer, checkpoint, *args, **kwargs)
        self.run.close()
        self.run.close_local_tier()
        return result

    def run_epoch(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """It is patched only for `check_resume`, and comes after every callback's `on_train_begin`."""
        self.run.check_resume(functools.partial(live_state.ask, trainer))
        return original(trainer, *args, **kwargs)

    def after_step(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        """The Trainer calls it after each step and each epoch, and saves in there."""
        reporter.send_held_events(self.run.config)
        self.run.note_training()
        must_save, self._has_saved = trainer.control.should_save, False
        try:
            with contextlib.ExitStack() as self._until_callbacks_end:
                original(trainer, *args, **kwargs)
        finally:
            self._until_callbacks_end = None
        if must_save and trainer.args.save_strategy != "best" and not self._has_saved:
            warn_once(f"{type(trainer).__name__} saves by itself, so that is not faster, verified or timed")
        # A job that resumed from its last step would train nothing, and so make no final save.
        number = trainer.state.global_step
        if self.run.has_local_tier and number < trainer.state.max_steps and self.run.local_save_due(number):
            self._save_locally(trainer)

    def save_checkpoint(self, original: Any, trainer: Any, model: Any, trial: Any) -> None:
        number, reader, in_loop = trainer.state.global_step, first_reader(trainer), self._until_callbacks_end
        self._has_saved, self._options = True, self._options_of(trainer, trainer._get_output_dir(trial=trial))
        forget_answers()
        if Ranks().agree(None, bool(reader), doing=f"saving step {number}")[0]:
            reader = reader or "another rank's callback"
        obstacle = f"{reader} may read a checkpoint as soon as it is saved" if reader else None
        returns = when_to_return(self.run.config, obstacle, Returns.READABLE) if in_loop else Returns.DURABLE
        with contextlib.ExitStack() as block:
            files = block.enter_context(self.run.file_step(number, self._path_of(number), returns))
            _save_into(files, original, trainer, model, trial)
            # The earlier best step is spared until this one, which names the new best, is durable.
            best = step_named(os.path.basename(trainer.state.best_model_checkpoint or ""))
            self._best_steps.add(best)
            files.when_durable.append(lambda: self._best_steps.intersection_update([best]))
            if reader and in_loop:  # What it changes in the checkpoint must be in the manifest.
                files.publish()
                in_loop.push(block.pop_all())

    def finalize(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        reporter.send_held_events(self.run.config)
        self.run.wait()
        return original(trainer, *args, **kwargs)

    def _save_locally(self, trainer: Any) -> None:
        from transformers import Trainer

        number = trainer.state.global_step
        returns = Returns.COPIED if self.run.config.asynchronous == "on" else Returns.READABLE
        with self.run.file_step(number, self._path_of(number), returns, local=True) as files:
            try:
                _save_into(files, Trainer._save_checkpoint.stock_function, trainer, trainer.model, None)
            except Exception as error:  # Such as a full disk, which only this node has.
                files.fail(error)

    def _prepare(self, trainer: Any) -> None:
        saves = trainer.args.save_strategy != "no" or self.run.has_local_tier
        if saves and trainer.model is not None:
            weights = list(trainer.model.parameters())
            nbytes = sum(
                w.numel() * w.element_size() * (1 + _ADAM_MOMENTS) for w in weights if w.requires_grad
            )
            is_async = self.run.config.asynchronous == "on"
            self.run.prepare(
                [trainer.model], nbytes if trainer.args.should_save else 0, asynchronous=is_async
            )

    def _path_of(self, number: int) -> str:
        return os.path.join(str(self._options.directory), _NAMING.name(number))

    def _options_of(self, trainer: Any, directory: str) -> RunOptions:
        return RunOptions(
            absolute(directory),
            _NAMING,
            is_exempt=self._is_best,
            why_no_local_tier=_why_no_local_tier(trainer),
            last_step=trainer.args.max_steps if trainer.args.max_steps > 0 else None,
        )

    def _is_best(self, step: int) -> bool:
        return step in self._best_steps


def _save_into(files: FileStep, save: Any, trainer: Any, model: Any, trial: Any) -> None:
    """Run the Trainer's own `_save_checkpoint`, with the step's folder in the place of its directory."""

    def redirected(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda path, *args, **kwargs: function(files.redirect(path), *args, **kwargs)

    def push(path: str) -> None:
        if not files.is_local:
            files.publish()
            trainer._push_from_checkpoint(path)

    def rotate(*args: Any, **kwargs: Any) -> None:
        files.when_durable.append(functools.partial(save.__globals__["rotate_checkpoints"], *args, **kwargs))

    # The Trainer looks whether its best step exists. That may be this one, unless this one is local.
    exists = os.path.exists if files.is_local else redirected(os.path.exists)
    copy = rebound(
        save,
        os=Overlay(os, path=Overlay(os.path, join=redirected(os.path.join), exists=exists)),
        # A rank whose own disk has failed would never get to the barrier.
        dist=Overlay(dist, barrier=lambda: None) if files.is_local else dist,
        rotate_checkpoints=rotate,
    )
    writers = {name: redirected(getattr(trainer, name)) for name in WRITERS}
    copy(Overlay(trainer, _push_from_checkpoint=push, **writers), model, trial)


def _why_no_local_tier(trainer: Any) -> str | None:
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return "under DeepSpeed and FSDP, every node would need every rank's files"
    if trainer.args.save_only_model:
        return "with save_only_model, training can't resume from a checkpoint"
    if trainer.hp_search_backend:
        return "each trial of a search has a directory of its own"
    if not is_known(trainer._save_checkpoint):
        return "a subclass of Trainer may add files of its own to a checkpoint"
    return None
