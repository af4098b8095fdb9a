"""Megatron's `load_checkpoint`, run with our reader on the checkpoint that the run chooses."""

import os
from collections.abc import Callable
from typing import Any

from megatron.training import checkpointing

from ..distributed.ranks import Ranks
from ..errors import LoadError
from ..format.trackers import TEXT_TRACKER
from ..patching.arguments import by_name
from ..run.directory import RunOptions
from ..runs.choice import ResumeRequest
from . import live_state
from .internals import run_options
from .job import Job


class Loading:
    """Each public method takes the place of one of Megatron's functions, which it gets as `original`."""

    def __init__(self, job: Job) -> None:
        self._job, self._run = job, job.run
        self._ranks: Ranks | None = None
        self._of_the_load: tuple[Callable[[str], Any], Any] = job.option, None  # Its options and its group.

    def load_checkpoint(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        job, given, outer = self._job, by_name(original, args, kwargs), self._ranks

        def option(name: str) -> Any:
            overridden = name in given and (name != "finetune" or given[name] is not None)
            return given[name] if overridden else job.option(name)

        try:
            run, self._ranks = job.begin_call(), Ranks(given.get("checkpoint_group"))
            directory = given.get("load_dir", job.option(given.get("load_arg", "load")))
            source, request = self._source(directory, option)
            # A teacher or a reference model is loaded without an optimizer.
            is_checked = run.config.check_resume and given.get("optimizer") is not None
            if is_checked:
                chosen = {name: option(name) for name in ("no_load_optim", "load_optim")}
                self._of_the_load = chosen.get, given.get("dp_cp_group")
            return run.resume(
                lambda _: original(*args, **kwargs),
                request,
                source=source,
                ranks=self._ranks,
                is_checked=is_checked,
            )
        finally:
            self._ranks = outer

    def train_step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """It is patched only for `check_resume`."""
        self._run.check_resume(
            lambda load: live_state.ask(by_name(original, args, kwargs), *self._of_the_load, load)
        )
        return original(*args, **kwargs)

    def find_base(self, original: Any, load_dir: Any, *args: Any, **kwargs: Any) -> Any:
        attempt = self._run.loading
        return original((attempt and attempt.local_directory) or load_dir, *args, **kwargs)

    def load_base(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        return self._run.load_base(original, *args, **kwargs)

    def read_text_tracker(self, original: Any, tracker: str, *args: Any, **kwargs: Any) -> tuple[int, bool]:
        position = self._position(os.path.dirname(tracker), self._job.option("ckpt_step"))
        return position or original(tracker, *args, **kwargs)

    def resolve_iteration(
        self, original: Any, load_dir: str | None, *args: Any, **kwargs: Any
    ) -> tuple[int, bool, str]:
        step = by_name(original, (load_dir, *args), kwargs).get("ckpt_step")
        if load_dir is None or not (position := self._position(load_dir, step)):
            return original(load_dir, *args, **kwargs)
        return *position, os.path.join(load_dir, TEXT_TRACKER)

    def non_persistent_step(self, original: Any, directory: str, *args: Any, **kwargs: Any) -> int:
        """Megatron would ask only if there is a text tracker, which a kill may have left unwritten."""
        is_ours = self._job.option("non_persistent_ckpt_type") == "global" and directory
        position = self._run.loading.position(directory) if self._run.loading and is_ours else None
        return position[0] if position else original(directory, *args, **kwargs)

    def read_frozen_progress(self, original: Any, save_dir: str | None, *args: Any, **kwargs: Any) -> int:
        """With --freeze-all-layers, the tracker counts steps and names no checkpoint."""
        count = None if save_dir is None else self._run.trackers.count(save_dir)
        return original(save_dir, *args, **kwargs) if count is None else count

    def _source(self, directory: Any, option: Callable[[str], Any]) -> tuple[RunOptions, ResumeRequest]:
        """The run that Megatron is about to load from, and whether that is this job's own resume."""
        resumes = directory == option("load") and not (option("finetune") or option("freeze_all_layers"))
        pretrained = option("pretrained_checkpoint")
        if pretrained is not None and not self._has_tracker(directory):
            directory, resumes = pretrained, False
        source = run_options(directory, option)
        return source, source.request(option("ckpt_step") or None, self._run.config, resumes=resumes)

    def _has_tracker(self, directory: Any) -> bool:
        def look() -> bool:
            exist = self._run.trackers.exist(run_options(directory, self._job.option))
            return checkpointing.checkpoint_exists(directory) if exist is None else exist

        return (self._ranks or Ranks()).on_first(look, doing=f"resuming from {directory}", raises=LoadError)

    def _position(self, directory: Any, step: int | None) -> tuple[int, bool] | None:
        """Return what to tell Megatron that this directory's trackers say, or None for its own URL."""
        run, option = self._run, self._job.option
        if run.loading and (position := run.loading.position(directory or ".")):
            return position
        # Megatron also asks outside a load, as for --use-checkpoint-args.
        source, ranks = run_options(option("load"), option), self._ranks or Ranks()
        return run.trackers.position(directory, source, step, ranks, resumes=not option("finetune"))
