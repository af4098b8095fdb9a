"""A job's hold on a run that has trackers, as Megatron-LM's and Bridge's do."""

import functools
import os
from dataclasses import dataclass

from ..config import FastCkptConfig
from ..errors import ConfigError, LoadError
from ..format.trackers import Position
from ..runs.catalog import NON_PERSISTENT, Catalog, series_of
from ..runs.choice import FALLBACK_OFF, NAMED, Choice, Wish
from ..runs.killed import remove_killed_saves
from ..runs.namings import MegatronNaming
from ..runs.retention import Retention, delete
from ..stores import store_at
from ..util.paths import Location, absolute, is_url

# Formats whose checkpoints can be checked, which retention needs.
_CHECKABLE_FORMATS = ("torch_dist", "torch", "torch_dcp", "fsdp_dtensor")


@dataclass(frozen=True)
class RunOptions:
    """The framework's own options."""

    directory: Location | None
    naming: MegatronNaming
    has_non_persistent: bool = False
    non_persistent_directory: Location | None = None  # by default inside `directory`
    retain_interval: int | None = None
    format: str = "torch_dist"

    def catalog(self, timeout: float) -> Catalog | None:
        """None without a directory, and for a URL that has no store."""
        run = store_at(self.directory, timeout) if self.directory else None
        if not run:
            return None
        elsewhere = self.non_persistent_directory
        second = store_at(elsewhere, timeout) if elsewhere else run.child(NON_PERSISTENT)
        is_apart = self.has_non_persistent and second and second.path != run.path
        return Catalog(run, self.naming, second if is_apart else None)


class TrackedRun:
    """The run that a job saves to. Only the first rank records and deletes."""

    def __init__(self, options: RunOptions, config: FastCkptConfig) -> None:
        self.writes_shards = config.backend != "stock" and options.format == "torch_dist"
        is_ours = self.writes_shards or not is_url(options.directory or "")
        self.catalog = options.catalog(config.timeout) if is_ours else None
        self._has_swept = False
        self._options, self._keep = options, config.keep
        self._retention = Retention(config.timeout)
        if config.keep and options.directory and not self.catalog:
            raise ConfigError(f"keep={config.keep} can't work in the framework's own URL {options.directory}")
        if config.keep and options.format not in _CHECKABLE_FORMATS:
            raise ConfigError(f"keep={config.keep} can't work with the format {options.format}")

    def record(self, path: str) -> None:
        """Call it once the checkpoint is durable, and before a tracker names it."""
        if self.catalog and (name := self.catalog.name_of(path)):
            self.catalog.record(name)

    def after_commit(self, path: str) -> None:
        if self.catalog and not self._has_swept:
            self._has_swept = True
            self._retention.later(self.catalog, remove_killed_saves)
        if self._keep and self.catalog and (name := self.catalog.name_of(path)) and not series_of(name):
            self._retention.start(self.catalog, self._keep, spare_every=self._options.retain_interval)

    def clean_up(self, directory: str, keep: int, *, wait: bool) -> bool:
        """Stands in for the framework's clean-up, which goes by number. False if `directory` is not ours."""
        if not self.catalog or (name := self.catalog.name_of(os.path.join(directory, "any"))) is None:
            return False
        self._retention.start(self.catalog, max(1, keep), series=series_of(name))
        if wait:
            self._retention.wait()
        return True

    def delete_unless_retained(self, path: str, step: int) -> None:
        """Stands in for what `save_retain_interval` does to the previous checkpoint."""
        interval, name = self._options.retain_interval, self.catalog and self.catalog.name_of(path)
        if self.catalog and name and interval and step % interval:
            self._retention.later(self.catalog, functools.partial(delete, name=name))

    def may_delete(self, path: str) -> bool:
        """Whether the framework may delete a checkpoint that the one being saved follows."""
        if not self.catalog or not (name := self.catalog.name_of(path)):
            return True
        view = self.catalog.view(compare=False)
        return name in view.line(self.catalog.own_head(view)) and not view.lineage.nodes[name].damage


def wish_for(step: int | None, *, resumes: bool, config: FastCkptConfig) -> Wish:
    """Only a run's own resume falls back: fine-tuning from other weights would go unnoticed."""
    no_fallback = NAMED if step is not None or not resumes else None if config.fallback else FALLBACK_OFF
    return Wish(None if step is None else Position(step).name, no_fallback, continues=resumes)


class Attempt:
    """Answers a framework's questions about its trackers while it loads the chosen checkpoint."""

    def __init__(self, catalog: Catalog, choice: Choice) -> None:
        self._catalog, self._choice, self._was_told = catalog, choice, False

    @property
    def local_directory(self) -> str | None:
        """Takes the place of the run's, if the checkpoint is on the local tier."""
        return os.path.dirname(self._choice.path or "") if self._choice.local_step else None

    def position(self, directory: Location) -> tuple[int, bool] | None:
        """None for a directory outside the run."""
        if step := self._choice.local_step:
            is_local = absolute(directory) == self.local_directory
            self._was_told |= is_local
            return (step if is_local else -1), False
        if (series := self._catalog.series_at(directory)) is None:
            return None
        position = position_in(series, self._choice)
        self._was_told |= position[0] >= 0
        return position

    def check_was_loaded(self, wish: Wish) -> None:
        if self._choice.path and not wish.name and not self._was_told:
            raise LoadError(
                f"the framework never looked for {self._choice.path}, and would start from scratch"
            )


def position_in(series: str, choice: Choice) -> tuple[int, bool]:
    """The iteration and the `release` flag to give a framework that asks one directory's trackers."""
    if not choice.name or series_of(choice.name) != series:
        return -1, False
    name = os.path.basename(choice.name)
    return (0, True) if name == "release" else (int(name.removeprefix("iter_")), False)
