"""Where a trainer saves, and the lineage and retention of that directory."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, field

from ..config import FastCkptConfig
from ..errors import ConfigError, FastCkptError, describe
from ..runs.catalog import NON_PERSISTENT, Catalog, series_of
from ..runs.choice import FALLBACK_OFF, NAMED, ResumeRequest
from ..runs.killed import remove_killed_saves
from ..runs.namings import Naming, VersionedStepNaming
from ..runs.retention import Retention, delete
from ..runs.versions import delete_earlier_versions
from ..saving.deferred import DeferredFinalizer
from ..stores import store_at
from ..util.notices import warn_once
from ..util.paths import Location, is_url

# Formats whose checkpoints can be checked, which retention needs.
_CHECKABLE_FORMATS = ("torch_dist", "torch", "torch_dcp", "fsdp_dtensor")


@dataclass(frozen=True)
class RunOptions:
    """A trainer's own options. Runs that differ only in the last three are the same."""

    directory: Location | None
    naming: Naming
    has_non_persistent: bool = False
    non_persistent_directory: Location | None = None  # by default inside `directory`
    retain_interval: int | None = None
    format: str = "torch_dist"
    keep: int | None = None  # the trainer's own limit, where we enforce it in its place
    is_exempt: Callable[[int], bool] | None = None  # whether a step is never deleted
    rotates: bool = False  # whether the trainer deletes by rules of its own, which `keep` would disturb
    why_no_local_tier: str | None = field(default=None, compare=False)
    trains: bool = field(default=True, compare=False)
    last_step: int | None = field(default=None, compare=False)  # at which training will end, if that is known

    def request(self, step: int | None, config: FastCkptConfig, *, resumes: bool = True) -> ResumeRequest:
        """Only a run's own resume falls back: fine-tuning from other weights would go unnoticed."""
        no_fallback = NAMED if step is not None or not resumes else None if config.fallback else FALLBACK_OFF
        return ResumeRequest(None if step is None else self.naming.name(step), no_fallback, continues=resumes)

    def catalog(self, timeout: float) -> Catalog | None:
        """None without a directory, and for a URL that has no store."""
        run = store_at(self.directory, timeout) if self.directory else None
        if not run:
            return None
        elsewhere = self.non_persistent_directory
        second = store_at(elsewhere, timeout) if elsewhere else run.child(NON_PERSISTENT)
        is_apart = self.has_non_persistent and second and second.path != run.path
        return Catalog(run, self.naming, second if is_apart else None)


class RunDirectory:
    """The run that a job saves to. Only the first rank records and deletes."""

    def __init__(self, options: RunOptions, config: FastCkptConfig) -> None:
        self.writes_shards = config.backend != "stock" and options.format == "torch_dist"
        is_ours = self.writes_shards or not is_url(options.directory or "")
        self.catalog = options.catalog(config.timeout) if is_ours else None
        self._has_swept = False
        self.moving_trackers: tuple[str, DeferredFinalizer] | None = None  # to this path, in the background
        self._options, self.has_trackers = options, bool(options.naming.trackers)
        asked = None if options.rotates else config.keep
        self._keep = min(filter(None, (asked, options.keep)), default=None)
        self._retention = Retention(config.timeout)
        if asked and options.directory and not self.catalog:
            raise ConfigError(f"keep={config.keep} can't work in the framework's own URL {options.directory}")
        if asked and options.format not in _CHECKABLE_FORMATS:
            raise ConfigError(f"keep={config.keep} can't work with the format {options.format}")

    def record(self, path: str) -> None:
        """Call it once the checkpoint is durable, and before a tracker names it."""
        if self.catalog and (name := self.catalog.name_of(path)):
            self.catalog.record(name)

    def after_commit(self, path: str, holds_only_weights: bool = False) -> None:
        if self.catalog and not self._has_swept:
            self._has_swept = True
            self._retention.later(self.catalog, remove_killed_saves)
        if self._keep and self.catalog and (name := self.catalog.name_of(path)) and not series_of(name):
            # Weights alone must not be all that is left of a run.
            keep = max(self._keep, 2) if holds_only_weights else self._keep
            self._retention.start(self.catalog, keep, is_spared=self._is_spared)

    def note_saved(self, path: str, holds_only_weights: bool = False) -> None:
        """Both of the above, where there are no trackers. The step is committed, so a failure only warns."""
        try:
            if self.catalog and (name := self.catalog.name_of(path)) and self.catalog.fingerprint(name):
                self.catalog.record(name)
                if isinstance(self.catalog.naming, VersionedStepNaming):
                    self._retention.later(self.catalog, functools.partial(delete_earlier_versions, name=name))
                self.after_commit(path, holds_only_weights)
        except (OSError, FastCkptError) as error:
            warn_once(f"could not note {path} in its run's lineage: {describe(error)}", key="lineage")

    def note_loaded(self, path: str) -> None:
        """The job continues this checkpoint, which another process has chosen."""
        if self.catalog and (name := self.catalog.name_of(path)):
            self.catalog.continue_from(name, self.catalog.fingerprint(name))

    def tracked_path(self) -> str | None:
        name = self.catalog.tracked().newest if self.catalog else None
        return self.catalog.path(name) if self.catalog and name else None

    def wait_for_trackers(self, only_to: str | None = None) -> None:
        if self.moving_trackers and only_to in (None, self.moving_trackers[0]):
            self.moving_trackers[1].settle()

    def wait_for_deletions(self) -> None:
        self._retention.wait()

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
        if self.catalog and name and not series_of(name) and interval and step % interval:
            self._retention.later(self.catalog, functools.partial(delete, name=name))

    def may_delete(self, path: str) -> bool:
        """Whether the framework may delete a checkpoint that the one being saved follows."""
        if not self.catalog or not (name := self.catalog.name_of(path)):
            return True
        view = self.catalog.view(compare=False)
        return name in view.line(self.catalog.own_head(view)) and not view.lineage.nodes[name].damage

    def _is_spared(self, step: int) -> bool:
        interval, is_exempt = self._options.retain_interval, self._options.is_exempt
        return bool((interval and step % interval == 0) or (is_exempt and is_exempt(step)))
