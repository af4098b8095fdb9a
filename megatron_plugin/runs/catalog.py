"""A run's checkpoints: which exist, which are whole, and which belong to which line of training."""

import bisect
import contextlib
import copy
import itertools
import math
import os
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

from ..errors import DamagedCheckpointError, LoadError, SaveError
from ..format.lineage import LINEAGE_FILE, MAX_LINEAGE_BYTES, Lineage, Node
from ..format.metadata import METADATA
from ..format.names import TRAIN_STATE
from ..format.trackers import MAX_TRACKER_BYTES, Position, parse_tracker
from ..integrity.checkup import Checkup, examine
from ..integrity.kinds import UNKNOWN, fingerprint
from ..stores import Store, store_at
from ..util.notices import warn_once
from ..util.paths import Location, absolute, parent_and_name
from .namings import Naming

# Starts the name of a non-persistent checkpoint, wherever its directory is.
NON_PERSISTENT = "non_persistent"
_MAX_REASON_LENGTH = 500


@dataclass
class Tracked:
    """What one directory's trackers say."""

    named: dict[str, str] = field(default_factory=dict)  # by tracker, in order of precedence
    unreadable: dict[str, str] = field(default_factory=dict)  # why, by tracker

    @property
    def newest(self) -> str | None:
        return next(iter(self.named.values()), None)


@dataclass
class View:
    """The run at one moment. Checkpoints that the lineage's file lacks are added to it by number."""

    lineage: Lineage
    present: set[str]
    unrecorded: set[str]

    def line(self, name: str | None) -> list[str]:
        return [ancestor for ancestor in self.lineage.line(name) if ancestor in self.present]

    def order(self, name: str) -> tuple[float, bool, str]:
        """By step. Of one step, the framework would take the non-persistent one, or the `-last`."""
        node = self.lineage.nodes.get(name)
        preferred = series_of(name) == NON_PERSISTENT or _is_last(name)
        return -1 if not node or node.step is None else node.step, preferred, name


def series_of(name: str) -> str:
    return os.path.dirname(name)


def _is_last(name: str) -> bool:
    return name.removesuffix(".ckpt").endswith("last")


class Catalog:
    """One rank uses it for the whole job. Any number of jobs may have one on the same run."""

    def __init__(self, run: Store, naming: Naming, non_persistent: Store | None = None) -> None:
        self.run, self.naming = run, naming
        self.series = {"": run} | ({NON_PERSISTENT: non_persistent} if non_persistent else {})
        # What this job has loaded or saved last, and its ancestors, each with its fingerprint.
        self._own_line: list[tuple[str, str | None]] = []
        self._has_compared = False

    @property
    def last_own(self) -> tuple[str | None, str | None]:
        """The name and fingerprint of what this job has loaded or saved last."""
        return self._own_line[0] if self._own_line else (None, None)

    def place(self, name: str) -> tuple[Store, str]:
        return self.series[series_of(name)], os.path.basename(name)

    def path(self, name: str) -> str:
        store, inner = self.place(name)
        return store.path_of(inner)

    def name_of(self, path: str) -> str | None:
        """None for a path outside this run."""
        folder, inner = parent_and_name(path)
        other = store_at(folder, self.run.timeout)
        for series, store in self.series.items():
            if other and (store.path == folder or store.identity() == other.identity()):
                return os.path.join(series, inner)
        return None

    def series_at(self, directory: Location) -> str | None:
        return next(
            (series for series, store in self.series.items() if store.path == absolute(directory)), None
        )

    def fingerprint(self, name: str) -> str | None:
        return fingerprint(*self.place(name))

    def examine(self, name: str, *, contents: bool = False, brief: bool = False) -> Checkup:
        return examine(*self.place(name), contents=contents, brief=brief)

    def tracked(self, series: str = "") -> Tracked:
        store, tracked = self.series[series], Tracked()
        for tracker in self.naming.trackers:
            try:
                if (content := _tracker_content(store, tracker)) is not None:
                    name = self.naming.named_in(content, store.path_of(tracker))
                    tracked.named[tracker] = os.path.join(series, name)
            except DamagedCheckpointError as error:
                tracked.unreadable[tracker] = str(error)
        return tracked

    def newest(self) -> dict[str, str | None]:
        """What the trackers name, or else the highest step or the `-last`, with the recorded fingerprints."""
        names = [name for series in self.series if (name := self.tracked(series).newest)]
        view = self.view(newest=names)
        if not self.naming.trackers:
            names = self.highest(view) or list(filter(_is_last, view.present))
        return {name: view.lineage.nodes[name].fingerprint for name in names}

    def highest(self, view: View) -> list[str]:
        """The step that a trainer without trackers resumes from, if any. Abandoned steps come last."""
        head, nodes = view.lineage.head, view.lineage.nodes
        own = view.line(head)[:1]

        def rank(name: str) -> tuple[bool, tuple[float, bool, str]]:
            continues_head = not nodes[name].committed and (not head or head in view.lineage.line(name))
            return name in own or continues_head, view.order(name)

        def is_finished(name: str) -> bool:
            if nodes[name].committed:
                return True
            checkup = self.examine(name, brief=True)
            if checkup.found.kind is UNKNOWN:
                warn_once(f"{self.path(name)} is {UNKNOWN.description}: it is neither resumed nor deleted")
            return checkup.found.kind is not UNKNOWN and not self.is_unfinished(name, checkup)

        ranked = sorted(view.present, key=rank, reverse=True) if self.naming.resumes_highest else []
        return list(itertools.islice(filter(is_finished, ranked), 1))

    def ends_in_an_unknown_format(self) -> bool:
        """Whether the highest step is in a format that we don't know, in a run that we have not saved to."""
        if self.recorded().head:
            return False
        steps = {self.naming.step(self.run, name) or 0: name for name in self.naming.names(self.run)}
        checkup = self.examine(steps[max(steps)], brief=True) if steps else None
        return checkup is not None and checkup.found.kind is UNKNOWN

    def recorded(self) -> Lineage:
        """As its file has it."""
        if not self.run.exists(LINEAGE_FILE):
            return Lineage()
        try:
            return Lineage.parse(self.run.read(LINEAGE_FILE, MAX_LINEAGE_BYTES))
        except (ValueError, DamagedCheckpointError) as error:
            warn_once(f"{self.run.path_of(LINEAGE_FILE)} is unusable, so checkpoints go by number: {error}")
            return Lineage()

    def view(self, *, newest: Collection[str] = (), compare: bool = True) -> View:
        """`newest` get a place even if they are gone. `compare` finds those that others have saved over."""
        lineage = self.recorded()
        present = {
            os.path.join(series, name)
            for series, store in self.series.items()
            for name in self.naming.names(store)
        }
        if compare:
            lineage.drop({name for name in present if self._was_replaced(name, lineage.nodes.get(name))})
        view = View(lineage, present, (present | set(newest)) - set(lineage.nodes))
        self._add_by_number(view, newest)
        return view

    def is_unfinished(self, name: str, checkup: Checkup) -> bool:
        """Rather than damaged: it looks like a save that was killed, and nothing shows that it once ended."""
        node, tracked = self.recorded().nodes.get(name), self.tracked(series_of(name))
        was_committed = bool(node and (node.committed or node.damage)) or name in tracked.named.values()
        was_committed |= TRAIN_STATE in checkup.found.names and METADATA not in checkup.found.names
        return checkup.looks_unfinished and not was_committed

    def own_head(self, view: View) -> str | None:
        """The newest that is left of this job's own line."""
        nodes = view.lineage.nodes
        for name, mark in self._own_line:
            if name in view.present and name in nodes and nodes[name].fingerprint == mark:
                return name
        return None

    def continue_from(self, name: str, mark: str | None) -> None:
        """This job has loaded the checkpoint with this name and fingerprint, here or from a copy."""
        view = self.view()
        node = view.lineage.nodes.get(name)
        self._follow(view, name if node and node.fingerprint == mark else None)

    def record(self, name: str) -> None:
        """Note that this job has committed `name`. Call it before a tracker names that."""
        with self._changing(compare=not self._has_compared) as view:
            store, inner = self.place(name)
            if name not in view.present and store.exists(inner):
                return  # not one of the run's own, such as `release`
            if not (mark := self.fingerprint(name)):
                raise SaveError(f"{self.path(name)} was removed as it was saved, perhaps by another job")
            step = (
                view.lineage.nodes[name].step if name in view.unrecorded else self.naming.step(store, inner)
            )
            view.lineage.drop({name})
            view.lineage.nodes[name] = Node(step, mark, self.own_head(view), committed=True)
            view.lineage.head = name
        self._follow(view, name)
        self._has_compared = True

    def remember(self, findings: Mapping[str, str | None]) -> None:
        """Why each of these is damaged, or None for one that has loaded whole."""
        known = self.recorded().nodes
        if any(
            bool(reason) != bool(name in known and known[name].damage) for name, reason in findings.items()
        ):
            with self._changing(compare=True) as view:
                for name in findings.keys() & view.lineage.nodes.keys():
                    reason = (findings[name] or "")[:_MAX_REASON_LENGTH] or None
                    view.lineage.nodes[name] = view.lineage.nodes[name]._replace(damage=reason)

    def without_timeout(self) -> "Catalog":
        """A copy for a background thread, which keeps nobody waiting."""
        twin = copy.copy(self)
        twin.series = {series: store.child("") for series, store in self.series.items()}
        for store in twin.series.values():
            store.timeout = None
        twin.run = twin.series[""]
        return twin

    @contextlib.contextmanager
    def _changing(self, *, compare: bool) -> Iterator[View]:
        self.run.make()
        with self.run.locked():
            yield (view := self.view(compare=compare))
            nodes, protected = view.lineage.nodes, {view.lineage.head}
            gone = {name for name in nodes if name not in view.present and series_of(name) in self.series}
            unplaced = {name for name in view.unrecorded & nodes.keys() if not _is_worth_keeping(nodes[name])}
            view.lineage.drop((gone | unplaced) - (protected - view.unrecorded))
            self.run.write(LINEAGE_FILE, view.lineage.content())

    def _follow(self, view: View, name: str | None) -> None:
        self._own_line = [
            (ancestor, view.lineage.nodes[ancestor].fingerprint) for ancestor in view.line(name)
        ]

    def _was_replaced(self, name: str, node: Node | None) -> bool:
        """Damage changes a fingerprint too, and must not cost a checkpoint its place."""
        try:
            differs = node and self.fingerprint(name) not in (node.fingerprint, None)
            return bool(differs) and not self.examine(name, brief=True).problems
        except LoadError:  # whoever needs this checkpoint meets the error again
            return False

    def _add_by_number(self, view: View, newest: Collection[str]) -> None:
        """Each continues the next lower one, but never one that is known to be abandoned."""
        nodes = view.lineage.nodes
        chain = sorted(view.lineage.line(view.lineage.head), key=view.order)
        for name in view.unrecorded:
            nodes[name] = Node(None, None, None)
            with contextlib.suppress(LoadError):  # as above
                nodes[name] = Node(self.naming.step(*self.place(name)), None, None)
                nodes[name] = nodes[name]._replace(fingerprint=self.fingerprint(name))

        def order(name: str) -> tuple[float, bool, str]:
            # One that no longer tells its step is the oldest, unless the framework says otherwise.
            is_last = name in newest and nodes[name].step is None and not self.naming.trackers
            return (math.inf, True, name) if is_last else view.order(name)

        for name in sorted(view.unrecorded, key=order):
            at = bisect.bisect(chain, order(name), key=order)
            nodes[name] = nodes.pop(name)._replace(parent=chain[at - 1] if at else None)
            chain.insert(at, name)


def read_tracker(store: Store, name: str) -> Position | None:
    """None if there is no such tracker. Raises `DamagedCheckpointError` if it says nothing usable."""
    content = _tracker_content(store, name)
    return None if content is None else parse_tracker(content, store.path_of(name))


def _tracker_content(store: Store, name: str) -> bytes | None:
    if not store.exists(name) and name not in (store.entries() or ()):  # a broken link is listed
        return None
    return store.read(name, MAX_TRACKER_BYTES + 1)


def _is_worth_keeping(node: Node) -> bool:
    return node.committed or bool(node.damage) or (node.fingerprint is not None and node.step is not None)
