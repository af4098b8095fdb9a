"""Which checkpoint a resume takes. Reads files and changes none."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from ..errors import DamagedCheckpointError
from ..integrity.kinds import UNKNOWN, find
from ..util.notices import warn_once
from .catalog import Catalog, Tracked, View, series_of
from .namings import VersionedStepNaming
from .versions import newest_version

NAMED = "It was asked for by name, so no other is tried"
FALLBACK_OFF = "Fallback is off"


@dataclass(frozen=True)
class ResumeRequest:
    """What the user or the framework asks for."""

    name: str | None = None  # by default, what the trackers name
    no_fallback: str | None = None  # why no other checkpoint will do
    continues: bool = True  # False where only weights are taken, and the steps start anew
    # For a checkpoint that the framework's own code reads, so that the load checks no CRC.
    needs_crcs: Callable[[str], bool] = lambda path: False


@dataclass
class Choice:
    name: str | None = None  # None: nothing was ever committed here
    path: str | None = None
    mark: str | None = None  # its fingerprint
    notes: list[str] = field(default_factory=list)  # what the user must be told
    fell_back: bool = False
    local_step: int | None = None  # if `path` is on the local tier; then `name` is what that continues


def choose(catalog: Catalog, request: ResumeRequest, damaged: dict[str, str]) -> Choice:
    """The newest whole checkpoint of its line. Passes over those in `damaged`, and adds what it finds."""
    choice = Choice()
    if request.name and isinstance(catalog.naming, VersionedStepNaming):
        request = replace(request, name=newest_version(catalog, request.name))

    def is_usable(name: str, *, by_name: bool = False) -> bool:
        if name not in damaged:
            contents = request.needs_crcs(catalog.path(name))
            checkup = catalog.examine(name, contents=contents)
            if not (reason := checkup.flaw(weights_only=by_name)):
                if contents and (checkup.unchecked or not checkup.found.kind.is_checkable):
                    warn_once(f"{catalog.path(name)} was written without CRCs, so it is loaded unchecked")
                return True
            damaged[name] = reason
        choice.notes.append(f"{catalog.path(name)} is unusable: {damaged[name]}")
        return False

    def refuse(cause: str) -> DamagedCheckpointError:
        return DamagedCheckpointError(f"{cause} {catalog.run.path}: {'; '.join(choice.notes)}")

    has_trackers = catalog.naming.trackers and not request.name
    tracked = {series: catalog.tracked(series) for series in catalog.series if has_trackers}
    newest = [request.name] if request.name else [found.newest for found in tracked.values() if found.newest]
    choice.notes += [reason for found in tracked.values() for reason in found.unreadable.values()]
    start: str | None
    if request.name and request.no_fallback:
        view, start = None, request.name
    else:
        view = catalog.view(newest=newest)
        newest = newest or catalog.highest(view)
        if not newest and not choice.notes:
            if view.present and catalog.naming.trackers:
                last = max(view.present, key=view.order)
                choice.notes.append(f"{catalog.run.path} holds {last}, but no tracker: it is not resumed")
            return choice
        if not (start := _start(view, newest, tracked, choice.notes)):
            raise refuse("there is no whole checkpoint in")

    choice.fell_back = any(catalog.naming.trackers[0] in found.unreadable for found in tracked.values())
    choice.fell_back |= any(found.unreadable and not found.named for found in tracked.values())
    if not is_usable(start, by_name=request.no_fallback == NAMED):
        choice.fell_back = True
    if choice.fell_back and request.no_fallback:
        choice.notes[-1] += f". {request.no_fallback}"
        raise refuse("cannot resume from")
    choice.name = start
    if view and start in damaged:
        # A framework looks only in a directory that has a tracker.
        untracked = {series for series, found in tracked.items() if not (found.named or found.unreadable)}
        older = [name for name in view.line(start) if name != start and series_of(name) not in untracked]
        known = (name for name in older if find(*catalog.place(name)).kind is not UNKNOWN)
        choice.name = next(filter(is_usable, known), None)
        for name in sorted(view.unrecorded & view.present - {start, *damaged}):
            if view.lineage.nodes[name].step is None:  # it may be newer, so it must not go unmentioned
                is_usable(name)
        if not choice.name:
            if others := sorted(view.present - {start, *older}, key=view.order):
                choice.notes.append(f"{', '.join(others[-3:])} did not lead to it, and load only by name")
            raise refuse("there is no whole checkpoint in")
    for name in newest:
        if name != choice.name and name not in damaged:
            is_usable(name)
    choice.notes += _disagreements(tracked)
    choice.path, choice.mark = catalog.path(choice.name or start), catalog.fingerprint(choice.name or start)
    return choice


def _start(view: View, newest: list[str], tracked: dict[str, Tracked], notes: list[str]) -> str | None:
    current = list(view.lineage.line(view.lineage.head))
    candidates = list(newest)
    for series, found in tracked.items():
        if found.unreadable and not found.named:
            own = [name for name in view.line(view.lineage.head) if series_of(name) == series]
            later = [name for name in view.unrecorded & view.present if series_of(name) == series]
            # Before the plugin's first commit, no line is known.
            rest = [] if current else [name for name in view.present if series_of(name) == series]
            candidates += [*own[:1], *later, *rest]
    untracked = {series for series, found in tracked.items() if not (found.named or found.unreadable)}
    if current and series_of(current[0]) in untracked and not set(candidates) & {*current, *view.unrecorded}:
        candidates += [name for name in view.line(current[0]) if series_of(name) not in untracked][:1]
    if any(name in current for name in candidates):
        # After a rollback, the tracker of the other series still names the line that was left.
        abandoned = [name for name in candidates if name not in current and name not in view.unrecorded]
        notes += [f"{name} is passed over, as the run was rolled back from it" for name in abandoned]
        candidates = [name for name in candidates if name not in abandoned]
    return max(candidates, key=view.order, default=None)


def _disagreements(tracked: dict[str, Tracked]) -> Iterator[str]:
    for found in tracked.values():
        if len(set(found.named.values())) > 1:
            said = ", but ".join(f"{tracker} names {name}" for tracker, name in found.named.items())
            yield f"{said}. {next(iter(found.named))} wins; to load another, pass --ckpt-step"
