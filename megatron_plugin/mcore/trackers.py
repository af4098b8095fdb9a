"""Answers what Megatron-LM and Bridge ask of a directory's trackers outside the load of a checkpoint."""

import os

import torch.distributed as dist

from ..config import FastCkptConfig
from ..distributed.ranks import Ranks, attempt
from ..errors import LoadError
from ..format.trackers import TEXT_TRACKER
from ..run.attempt import position_in
from ..run.directory import RunOptions
from ..runs.catalog import NON_PERSISTENT, Catalog, read_tracker, series_of
from ..runs.choice import Choice, ResumeRequest, choose
from ..stores import store_at
from ..util.paths import Location
from .load import load_common_state


class TrackerReader:
    """Each method returns None for a URL that only the trainer can open."""

    def __init__(self, config: FastCkptConfig) -> None:
        self._config = config

    def exist(self, source: RunOptions) -> bool | None:
        catalog = source.catalog(self._config.timeout)
        return any(map(catalog.run.exists, catalog.naming.trackers)) if catalog else None

    def newest(self, source: RunOptions) -> str | None:
        catalog = source.catalog(self._config.timeout)
        return (catalog.tracked().newest or "") if catalog else None

    def count(self, directory: Location) -> int | None:
        """Return the text tracker's number, also where it names no checkpoint."""
        if not (store := store_at(directory, self._config.timeout)):
            return None
        position = read_tracker(store, TEXT_TRACKER)
        return position.iteration if position else 0

    def position(
        self, directory: Location, source: RunOptions, step: int | None, ranks: Ranks, *, resumes: bool
    ) -> tuple[int, bool] | None:
        """Return the iteration and the `release` flag that a load from `source` would take in `directory`."""
        if not (store := store_at(directory or ".", self._config.timeout)):
            return None
        catalog = source.catalog(self._config.timeout)
        if not catalog or (series := catalog.series_at(store.path)) is None:
            resumes &= directory == source.non_persistent_directory
            step = None if resumes or os.path.basename(store.path) == NON_PERSISTENT else step
            catalog, series = Catalog(store, source.naming), ""
        request = source.request(step or None, self._config, resumes=resumes)
        if not dist.is_initialized() and (name := self._tracked_if_readable(catalog, request)):
            return position_in(series, Choice(name))
        doing = f"resuming from {directory}"
        choice = ranks.on_first(lambda: choose(catalog, request, {}), doing=doing, raises=LoadError)
        return position_in(series, choice)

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
        error = name and attempt(lambda: load_common_state(catalog.path(name), self._config))[1]
        return None if error else name
