"""Deletes the old checkpoints of a job's own line, once a newer one is committed."""

import atexit
import concurrent.futures
import functools
from collections.abc import Callable
from concurrent.futures import Future

from ..errors import LoadError, describe
from ..format.metadata import METADATA
from ..format.names import COMMON_FILE, FORMAT_FILE
from ..integrity.checkup import Checkup
from ..integrity.formats.step import STEP
from ..integrity.kinds import UNKNOWN, holds_shards
from ..stores.base import DELETING
from ..util.notices import warn, warn_once
from ..util.threads import in_thread
from .catalog import Catalog, View, series_of

IsSpared = Callable[[int], bool]


class Retention:
    """Runs deletions in the background, in the order in which they were asked for."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._running: list[Future[None]] = []

    def start(
        self, catalog: Catalog, keep: int, *, series: str = "", is_spared: IsSpared | None = None
    ) -> None:
        self.later(catalog, functools.partial(prune, keep=keep, series=series, is_spared=is_spared))

    def later(self, catalog: Catalog, delete: Callable[[Catalog], None]) -> None:
        catalog, earlier = catalog.without_timeout(), self._running[-1:]

        def run() -> None:
            concurrent.futures.wait(earlier)
            try:
                delete(catalog)
            except Exception as error:
                warn(f"could not delete old checkpoints in {catalog.run.path}: {describe(error)}")

        if not self._running:
            atexit.register(self.wait)
        self._running = [*(task for task in self._running if not task.done()), in_thread(run)]

    def wait(self) -> None:
        if concurrent.futures.wait(self._running, self._timeout).not_done:
            warn("deleting old checkpoints has not ended within the timeout; a later save goes on with it")


def prune(catalog: Catalog, keep: int, *, series: str = "", is_spared: IsSpared | None = None) -> None:
    """Keep `keep` that a resume would take, and those whose step `is_spared`.

    Damaged and abandoned checkpoints, unknown formats and links neither count nor go. Killed saves go.
    """
    view = catalog.view()
    _delete(catalog, series, _Surplus(catalog, view, keep, series, is_spared).names(), view)


def delete(catalog: Catalog, name: str) -> None:
    """A link stays, and so does what it leads to."""
    view, (store, inner) = catalog.view(), catalog.place(name)
    entry = (store.entries() or {}).get(inner)
    may_go = name in view.present and entry and not entry.is_link
    _delete(catalog, series_of(name), [name] if may_go else [], view)


def _delete(catalog: Catalog, series: str, names: list[str], view: View) -> None:
    store = catalog.series[series]
    for name in names:
        try:
            with catalog.run.locked():
                if _is_unchanged(catalog, name, view):
                    store.retire(catalog.place(name)[1])
        except (OSError, LoadError) as error:
            warn_once(f"could not delete {catalog.path(name)}: {describe(error)}")
    for failure in store.reclaim():
        warn_once(f"could not delete an old checkpoint: {describe(failure)}")


def _is_unchanged(catalog: Catalog, name: str, before: View) -> bool:
    """Another job may have committed under this name meanwhile."""
    then, now = before.lineage.nodes[name], catalog.recorded().nodes.get(name)
    if now and (now.fingerprint, now.committed, now.damage) != (then.fingerprint, then.committed, None):
        return False
    named = catalog.tracked(series_of(name)).named.values()
    return catalog.fingerprint(name) in (then.fingerprint, None) and name not in named


class _Surplus:
    def __init__(
        self, catalog: Catalog, view: View, keep: int, series: str, is_spared: IsSpared | None
    ) -> None:
        self._catalog, self._view, self._nodes = catalog, view, view.lineage.nodes
        self._keep, self._series, self._spares = keep, series, is_spared
        self._entries = catalog.series[series].entries() or {}
        self._checkup = functools.cache(self._examine)

    def names(self) -> list[str]:
        own = self._line(self._catalog.own_head(self._view))
        if not (kept := self._needed(own)):
            return []
        # A resume follows the trackers, or without them the head, and another job may have moved either.
        trackers = [self._catalog.tracked(series).named for series in self._catalog.series]
        starts = {self._view.lineage.head, *(name for named in trackers for name in named.values())}
        starts -= set(self._view.line(self._catalog.own_head(self._view))) - set(own)  # the other series
        needed = {*kept, *(name for start in starts for name in self._needed(self._line(start)))}
        older = own[own.index(kept[-1]) + 1 :] if len(kept) == self._keep else []
        surplus = [name for name in older if not self._is_spared(name) and self._may_go(name)]
        others = sorted(self._view.present - {*surplus, *kept})
        killed = [name for name in others if self._was_killed(name, newest=kept[0], oldest=kept[-1])]
        return [
            name
            for name in (*reversed(surplus), *killed)
            if name not in needed and not self._is_link(name) and self._catalog.naming.is_disposable(name)
        ]

    def _line(self, start: str | None) -> list[str]:
        return [name for name in self._view.line(start) if series_of(name) == self._series]

    def _needed(self, line: list[str]) -> list[str]:
        needed: list[str] = []
        for name in line:
            if len(needed) < self._keep and not (needed and self._is_spared(name)) and self._is_whole(name):
                needed.append(name)
        return needed

    def _is_spared(self, name: str) -> bool:
        return bool(self._spares and self._spares(self._nodes[name].step or 0))

    def _is_whole(self, name: str) -> bool:
        checkup = None if self._nodes[name].damage or self._is_link(name) else self._checkup(name)
        return checkup is not None and not checkup.flaw()

    def _is_link(self, name: str) -> bool:
        entry = self._entries.get(self._catalog.place(name)[1])
        return not entry or entry.is_link

    def _may_go(self, name: str) -> bool:
        """Damage is evidence, and stays."""
        checkup = None if self._nodes[name].damage else self._checkup(name)
        return checkup is not None and (not checkup.flaw() or DELETING in checkup.found.names)

    def _was_killed(self, name: str, *, newest: str, oldest: str) -> bool:
        node = self._nodes[name]
        if series_of(name) != self._series or node.committed or node.damage:
            return False
        # A later step may still be being written. Shards that did reach their commit get the usual time.
        if self._view.order(name) >= self._view.order(oldest if node.fingerprint else newest):
            return False
        if self._is_spared(name):
            return False
        checkup = self._checkup(name)
        if not checkup or not (DELETING in checkup.found.names or self._catalog.is_unfinished(name, checkup)):
            return False
        return bool(checkup.late_files_missing or _is_only_leftovers(checkup))

    def _examine(self, name: str) -> Checkup | None:
        """None for one that we can't judge."""
        try:
            checkup = self._catalog.examine(name, brief=True)
        except LoadError as error:
            warn_once(f"{self._catalog.path(name)} is neither counted nor deleted: {error}")
            return None
        return None if checkup.found.kind is UNKNOWN else checkup


def _is_only_leftovers(checkup: Checkup) -> bool:
    """A directory with other things in it, such as an export, is somebody's own."""
    names = checkup.found.names
    ours = holds_shards(names) or all(
        name in (COMMON_FILE, FORMAT_FILE) or "fast-ckpt" in name for name in names
    )
    return checkup.looks_unfinished and (checkup.found.kind is STEP or (METADATA not in names and ours))
