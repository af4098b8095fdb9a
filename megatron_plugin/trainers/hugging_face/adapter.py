"""Tells a `TrainerRun` where and when one of Hugging Face's trainers saves and loads."""

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ...distributed.ranks import Ranks
from ...engine.resources import shared_resources
from ...patching.rebind import Overlay, rebound
from ...run.checking import CheckedFiles
from ...run.directory import RunOptions
from ...run.file_step import FileStep, Returns
from ...run.trainer_run import TrainerRun
from ...runs.choice import NAMED, Choice, ResumeRequest
from ...runs.namings import StepNaming
from ...runs.steps import step_named
from ...timing.clock import Clock
from ...timing.reporter import reporter
from ...util.notices import warn_once
from ...util.paths import absolute, parent_and_name
from ..shared import already_checked, when_to_return, with_our_reader
from .latest import directory_searched_for, forget_answers
from .readers import first_reader

# Each takes the checkpoint's directory first.
WRITERS = ("save_model", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
_NAMING = StepNaming("checkpoint-")
_LOADED_ON_THE_CPU = ("model.safetensors", "optimizer.pt")
_ADAM_MOMENTS = 2


class TrainerAdapter:
    """Each public method stands in for one of the Trainer's, which it gets as `original`."""

    def __init__(self, trainer: Any, clock: Clock) -> None:
        self._best_steps: set[int | None] = set()
        self._options = self._options_of(trainer, trainer.args.output_dir)
        self.run = TrainerRun(lambda: self._options, clock, shared_resources(clock.config))
        self._until_callbacks_end: contextlib.ExitStack | None = None  # while the loop may save
        self._has_saved = False
        self._log_load: Callable[[float], None] | None = None
        self._checked: CheckedFiles | None = None
        self._loading_s = 0.0

    def train(
        self, original: Any, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        self.run.wait()
        self._options = self._options_of(trainer, trainer.args.output_dir)
        self._loading_s = 0.0
        reporter.hold_events()  # The Trainer starts its W&B run after the load.
        is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
        checkpoint = self._resume(
            resume_from_checkpoint, is_alone=trainer.args.world_size == 1 and not is_sharded
        )
        forget_answers()
        self._prepare(trainer)
        with already_checked(checkpoint if isinstance(checkpoint, str) else None):
            result = original(trainer, checkpoint, *args, **kwargs)
        self.run.close()
        self.run.close_local_tier()
        return result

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
        if self.run.has_local_tier and self.run.local_save_due(trainer.state.global_step):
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
            self._best_steps.add(
                best := step_named(os.path.basename(trainer.state.best_model_checkpoint or ""))
            )
            files.when_durable.append(lambda: self._best_steps.intersection_update([best]))
            if reader and in_loop:  # What it changes in the checkpoint must be in the manifest.
                files.publish()
                in_loop.push(block.pop_all())

    def finalize(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        reporter.send_held_events(self.run.config)
        self.run.wait()
        return original(trainer, *args, **kwargs)

    def load_best_model(self, original: Any, trainer: Any) -> None:
        self.run.wait()
        path = absolute(trainer.state.best_model_checkpoint)
        if os.path.isdir(path):
            needs_all = trainer.is_deepspeed_enabled
            self.run.check_files(path, lambda file: needs_all or "model" in os.path.relpath(file, path))
        with already_checked(path):
            original(trainer)

    def load_weights(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        started = time.monotonic()
        if files := self._checked:
            import safetensors.torch

            def load_file(path: str, device: str = "cpu") -> Any:
                state = files.safetensors(path) if device == "cpu" else None
                return safetensors.torch.load_file(path, device) if state is None else state

            library = Overlay(safetensors, torch=Overlay(safetensors.torch, load_file=load_file))
            original = rebound(original, safetensors=library)
        original(trainer, *args, **kwargs)
        self._loading_s = time.monotonic() - started

    def load_optimizer(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        files, self._checked = self._checked, None
        (with_our_reader(original, files) if files else original)(trainer, *args, **kwargs)

    def load_the_rest(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """The Trainer loads the optimizer as it wraps the model, so the load's record has both."""
        started, weights_s = time.monotonic(), self._loading_s
        result = original(trainer, *args, **kwargs)
        log, self._log_load = self._log_load, None
        if log:
            log(weights_s + time.monotonic() - started)
        return result

    def _resume(self, asked: Any, *, is_alone: bool) -> Any:
        """Check what `train` is asked to resume from, and return what it must get instead."""
        own, ranks = str(self._options.directory), Ranks()
        if not ranks.have_the_same(f"{own} {asked or ''}", doing="resuming"):  # as under Ray Train
            if asked:
                warn_once("the ranks resume from different paths, so the Trainer loads them unchecked")
            return asked
        # A script may look for its last checkpoint on one rank, or while another makes the directory.
        directory, is_named = ranks.from_first((directory_searched_for(asked, own), _is_directory(asked)))
        if directory:
            source = dataclasses.replace(self._options, directory=directory)
            request = source.request(None, self.run.config)
            if self.run.ends_in_an_unknown_format(source):
                return asked
        elif is_named:
            directory, name = parent_and_name(asked)
            source, request = RunOptions(directory, _NAMING), ResumeRequest(name, NAMED)
        else:
            return asked

        def is_kept(file: str) -> bool:
            """With more ranks, all of them read these, and straight into their GPUs."""
            return is_alone and os.path.basename(file) in _LOADED_ON_THE_CPU

        def check(choice: Choice | None) -> Any:
            if not choice or not choice.path:
                if asked is True:
                    raise ValueError(f"No valid checkpoint found in output directory ({own})")
                return None
            if not choice.local_step:  # The tier has checked its own.
                self._checked = self.run.check_files(choice.path, is_kept=is_kept)
            self.run.note_load(choice.path, 0)
            return choice.path

        return self.run.resume(
            check, request, source=source, report=functools.partial(setattr, self, "_log_load")
        )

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


def _is_directory(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.isdir(value)


def _why_no_local_tier(trainer: Any) -> str | None:
    if trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return "under DeepSpeed and FSDP, every node would need every rank's files"
    if trainer.args.save_only_model:
        return "with save_only_model, training can't resume from a checkpoint"
    if trainer.hp_search_backend:
        return "each trial of a search has a directory of its own"
    from transformers import Trainer

    is_extended = type(trainer)._save_checkpoint.__module__.partition(".")[0] not in ("transformers", "trl")
    return (
        f"a subclass of {Trainer.__name__} may add files of its own to a checkpoint" if is_extended else None
    )
