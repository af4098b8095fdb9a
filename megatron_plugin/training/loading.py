"""Megatron's `load_checkpoint`, run with our reader on the checkpoint that the catalog chooses."""

import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from megatron.training import checkpointing

from ..distributed.ranks import Ranks, attempt
from ..errors import LoadError
from ..format.trackers import TEXT_TRACKER
from ..mcore.load import load_common_state
from ..patching.arguments import by_name
from ..run.attempt import position_in
from ..run.directory import RunOptions
from ..runs.catalog import NON_PERSISTENT, Catalog, read_tracker, series_of
from ..runs.choice import Choice, ResumeRequest, choose
from ..stores import store_at
from .internals import run_options
from .job import Job


class Loading:
    """Each public method takes the place of one of Megatron's functions, which it gets as `original`."""

    def __init__(self, job: Job) -> None:
        self._job, self._run = job, job.run
        self._ranks: Ranks | None = None

    def load_checkpoint(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        job, given, outer = self._job, by_name(original, args, kwargs), self._ranks

        def option(name: str) -> Any:
            overridden = name in given and (name != "finetune" or given[name] is not None)
            return given[name] if overridden else job.option(name)

        try:
            run, self._ranks = job.begin_call(), Ranks(given.get("checkpoint_group"))
            directory = given.get("load_dir", job.option(given.get("load_arg", "load")))
            source, request = self._source(directory, option)
            return run.resume(lambda _: original(*args, **kwargs), request, source=source, ranks=self._ranks)
        finally:
            self._ranks = outer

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
        if save_dir is None or not (store := store_at(save_dir, self._run.config.timeout)):
            return original(save_dir, *args, **kwargs)
        position = read_tracker(store, TEXT_TRACKER)
        return position.iteration if position else 0

    def _source(self, directory: Any, option: Callable[[str], Any]) -> tuple[RunOptions, ResumeRequest]:
        """The run that Megatron is about to load from, and whether that is this job's own resume."""
        resumes = directory == option("load") and not (option("finetune") or option("freeze_all_layers"))
        pretrained = option("pretrained_checkpoint")
        if pretrained is not None and not self._on_first(lambda: self._has_tracker(directory), directory):
            directory, resumes = pretrained, False
        source = run_options(directory, option)
        return source, source.request(option("ckpt_step") or None, self._run.config, resumes=resumes)

    def _has_tracker(self, directory: Any) -> bool:
        catalog = run_options(directory, self._job.option).catalog(self._run.config.timeout)
        if not catalog:
            return checkpointing.checkpoint_exists(directory)
        return any(map(catalog.run.exists, catalog.naming.trackers))

    def _position(self, directory: Any, step: int | None) -> tuple[int, bool] | None:
        """What to tell Megatron that this directory's trackers say. None for a URL."""
        job = self._job
        if not (store := store_at(directory or ".", self._run.config.timeout)):
            return None
        if self._run.loading and (position := self._run.loading.position(store.path)):
            return position

        # Megatron also asks outside a load, as for --use-checkpoint-args.
        resumes = not job.option("finetune")
        catalog = run_options(job.option("load"), job.option).catalog(self._run.config.timeout)
        if not catalog or (series := catalog.series_at(store.path)) is None:
            resumes &= directory == job.option("non_persistent_global_ckpt_dir")
            step = None if resumes or os.path.basename(store.path) == NON_PERSISTENT else step
            catalog, series = Catalog(store, run_options(None, job.option).naming), ""
        request = run_options(None, job.option).request(step or None, self._run.config, resumes=resumes)
        if not dist.is_initialized() and (name := self._tracked_if_readable(catalog, request)):
            return position_in(series, Choice(name))
        return position_in(series, self._on_first(lambda: choose(catalog, request, {}), directory))

    def _tracked_if_readable(self, catalog: Catalog, request: ResumeRequest) -> str | None:
        """Without a process group every rank asks by itself, so it must not examine all ranks' files.

        Only the arguments are read then. The load that follows makes the real choice.
        """
        tracked = [catalog.tracked(series) for series in catalog.series]
        if not request.name and any(found.unreadable for found in tracked):
            return None
        names = [request.name] if request.name else [found.newest for found in tracked if found.newest]
        # Of one step, Megatron takes the non-persistent one.
        name = max(names, key=lambda name: (position_in(series_of(name), Choice(name)), name), default=None)
        error = name and attempt(lambda: load_common_state(catalog.path(name), self._run.config))[1]
        return None if error else name

    def _on_first(self, action: Callable[[], Any], directory: Any) -> Any:
        return (self._ranks or Ranks()).on_first(action, doing=f"resuming from {directory}", raises=LoadError)
