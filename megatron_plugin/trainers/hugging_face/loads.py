"""Which checkpoint the Trainer resumes from, and the check of all that it loads."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable
from typing import Any

from ...distributed.ranks import Ranks
from ...patching.rebind import Overlay, rebound
from ...run.checking import CheckedFiles
from ...run.directory import RunOptions
from ...run.trainer_run import TrainerRun
from ...runs.choice import NAMED, Choice, ResumeRequest
from ...util.notices import warn_once
from ...util.paths import absolute, parent_and_name
from ..shared import already_checked, with_our_reader
from .latest import directory_searched_for

_LOADED_ON_THE_CPU = ("model.safetensors", "optimizer.pt")


class TrainerLoads:
    """Call `choose` before `train`. Each other method stands in for the `original` of the Trainer."""

    def __init__(self, run: TrainerRun) -> None:
        self._run = run
        self._log_load: Callable[[float], None] | None = None
        self._checked: CheckedFiles | None = None
        self._loading_s = 0.0

    def choose(self, trainer: Any, asked: Any, options: RunOptions) -> Any:
        """Check what `train` is asked to resume from, and return what it must get instead."""
        self._checked, self._loading_s = None, 0.0
        own, ranks = str(options.directory), Ranks()
        if not ranks.have_the_same(f"{own} {asked or ''}", doing="resuming"):  # as under Ray Train
            if asked:
                warn_once("the ranks resume from different paths, so the Trainer loads them unchecked")
                self._run.cannot_check_resume("the ranks resume from different paths")
            return asked
        # A script may look for its last checkpoint on one rank, or while another makes the directory.
        directory, is_named = ranks.from_first((directory_searched_for(asked, own), _is_directory(asked)))
        if directory:
            source = dataclasses.replace(options, directory=directory)
            request = source.request(None, self._run.config)
            if self._run.ends_in_an_unknown_format(source):
                self._run.cannot_check_resume("the last checkpoint has a format that fast-ckpt does not know")
                return asked
        elif is_named:
            directory, name = parent_and_name(asked)
            source, request = RunOptions(directory, options.naming), ResumeRequest(name, NAMED)
        else:
            return asked

        def is_kept(file: str) -> bool:
            """With more ranks, all of them read these, and straight into their GPUs."""
            is_sharded = trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled
            return ranks.size == 1 and not is_sharded and os.path.basename(file) in _LOADED_ON_THE_CPU

        def check(choice: Choice | None) -> Any:
            if not choice or not choice.path:
                if asked is True:
                    raise ValueError(f"No valid checkpoint found in output directory ({own})")
                return None
            if not choice.local_step:  # The tier has checked its own.
                self._checked = self._run.check_files(choice.path, is_kept=is_kept)
            self._run.note_load(choice.path, 0)
            return choice.path

        return self._run.resume(
            check, request, source=source, report=functools.partial(setattr, self, "_log_load")
        )

    def load_best_model(self, original: Any, trainer: Any) -> None:
        self._run.wait()
        path = absolute(trainer.state.best_model_checkpoint)
        if trainer.is_deepspeed_enabled:
            self._run.check_files(path)
        elif os.path.isdir(path):  # Each rank decides for itself whether it has a best model.
            self._run.check_files(
                path, lambda file: _is_weights(os.path.relpath(file, path)), Ranks(alone=True)
            )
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


def _is_weights(name: str) -> bool:
    """FSDP's shards are checked as they are loaded."""
    return "model" in name and not name.endswith(".distcp")


def _is_directory(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.isdir(value)
