"""Judges the checkpoints and trackers at some paths, for `verify` and `inspect`."""

import argparse
import contextlib
import os
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import LoadError, printable
from ..format.trackers import DEEPSPEED_TRACKER, MAX_TRACKER_BYTES, STATE_TRACKER, TEXT_TRACKER
from ..integrity import kinds
from ..integrity.checkup import Checkup, examine
from ..integrity.formats.base import DetectedCheckpoint, ValueFindings, ValuesRequest
from ..integrity.formats.verl_step import VERL_LOADER_STATE
from ..runs.catalog import Catalog
from ..runs.namings import DeepSpeedNaming, MegatronNaming
from ..runs.steps import step_named
from .discover import Directory, Discovery, discover
from .parts import parts_inside
from .place import Place, natural_order
from .terminal import progress_bar, say

WHOLE, DAMAGED, UNFINISHED = "whole", "damaged", "unfinished"
UNREADABLE, UNKNOWN = "unreadable", "unknown"
_MISSING = "missing"
_NAMES_SHOWN = 5
_CHECKS_OF_A_CHANGING_CHECKPOINT = 5
_SETTLE_S = 0.05
_LIGHTNINGS_LAST = "last.ckpt"
_VERL_STEP = "global_step_"


@dataclass
class Verdict:
    place: Place
    checkup: Checkup
    status: str = WHOLE
    notes: list[str] = field(default_factory=list)
    values: ValueFindings = field(default_factory=ValueFindings)
    label: str = ""

    @property
    def passes(self) -> bool:
        """What was not checked does not pass."""
        return self.status == WHOLE and not self.checkup.unchecked and not self.checkup.doubts

    def as_json(self) -> dict[str, Any]:
        problems = [problem._asdict() for problem in self.checkup.problems]
        return {"path": self.place.path, "status": self.status, "problems": problems, "notes": self.notes}


@dataclass
class Survey:
    is_of_one: bool  # the path was a checkpoint, not a directory of them
    verdicts: list[Verdict] = field(default_factory=list)
    trackers: dict[str, str] = field(default_factory=dict)  # the checkpoint that each names
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_partial: bool = False

    @property
    def exit_status(self) -> int:
        statuses = {verdict.status for verdict in self.verdicts}
        if self.problems or statuses & {DAMAGED, UNFINISHED}:
            return 1
        return 0 if all(verdict.passes for verdict in self.verdicts) and not self.is_partial else 2

    def as_json(self, describe: Callable[[Verdict], dict[str, Any]]) -> dict[str, Any]:
        return {
            "whole": not self.exit_status,
            "checkpoints": [verdict.as_json() | describe(verdict) for verdict in self.verdicts],
            "trackers": self.trackers,
            "problems": self.problems,
            "notes": self.notes,
        }

    def show_checkpoint_findings(self) -> None:
        for verdict in self.verdicts:
            for problem in verdict.checkup.problems:
                say(f"{verdict.label}: {problem}", "red")
            for note in verdict.notes:
                say(f"{verdict.label}: {note}", "yellow")

    def show_run_findings(self) -> None:
        for tracker, name in self.trackers.items():
            say(f"{tracker} names {name}")
        for text in self.problems:
            say(text, "red")
        for note in self.notes:
            say(note, "yellow")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", metavar="PATH", help="a checkpoint, or a directory with some at any depth"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.epilog = "Exit status: 0 all whole, 1 damaged or unfinished, 2 could not check everything."


def survey(paths: Sequence[str], reading: ValuesRequest | None = None) -> Survey:
    """Check the structure, and with `reading` the values. The runs may be saving and deleting meanwhile."""
    found = [discover(path) for path in paths]
    result = Survey(is_of_one=len(found) == 1 and bool(found[0].single))
    directories = {d.store.path: d for discovery in found for d in discovery.directories}
    listed = {place.store.path for directory in directories.values() for place in directory.checkpoints}
    singles = {p.store.path: p for d in found if (p := d.single) and p.store.path not in listed}
    parts = {p.store.path: p for d in found for p in d.parts if p.store.path not in singles}
    base, total = _base(paths, found), len(listed) + len(singles) + len(parts)
    if result.is_of_one and (single := found[0].single):
        base = single.path.removesuffix(single.name)

    with progress_bar() as bar:
        task, started = bar.add_task(""), set[str]()
        verdicts: dict[str, Verdict] = {}

        def show(done: int, whole: int) -> None:
            bar.update(task, completed=done, total=whole)

        def judge(place: Place) -> Verdict | None:
            is_the_one = result.is_of_one and place.name and place is found[0].single
            label = place.name if is_the_one else place.path.removeprefix(base) or place.path
            started.add(place.path)
            bar.reset(task, description=f"{len(started)}/{max(total, len(started))} {printable(label)}")
            if not (verdict := _judge(place, reading and reading._replace(progress=show))):
                return None
            verdict.label, verdicts[place.path] = label, verdict
            try:
                for part in parts_inside(place, verdict.checkup.found):
                    judge(part)
            except LoadError as error:
                verdict.checkup.doubts.append(f"it was not searched for other files: {error}")
                verdict.notes.append(verdict.checkup.doubts[-1])
            return verdict

        for place in singles.values():
            if not judge(place):
                raise LoadError(f"{place.path} was deleted while it was being checked")
        runs = [_RunFiles(result, directory, base, judge, verdicts) for directory in directories.values()]
        for place in (*(p for d in directories.values() for p in d.checkpoints), *parts.values()):
            if not judge(place):
                result.notes.append(f"{place.path.removeprefix(base)} was deleted while it was being checked")
        for run in runs:
            run.judge_trackers()
            run.note_lines()
    result.verdicts = list(verdicts.values())
    if len(paths) == 1 and parts:
        result.verdicts.sort(key=lambda verdict: natural_order(verdict.place.path))
    result.is_partial = not verdicts
    for discovery in found:
        for path, error in discovery.unlisted.items():
            if os.path.basename(path) != "lost+found":
                result.notes.append(f"{path} was not searched: {error}")
                result.is_partial = True
    return result


def _base(paths: Sequence[str], found: list[Discovery]) -> str:
    """What goes without saying at the start of each path that is shown."""
    if len(paths) > 1:
        return ""
    top = os.path.join(paths[0].rstrip("/") or "/", "")
    usual = f"{top}checkpoints"
    return f"{usual}/" if [directory.path for directory in found[0].directories] == [usual] else top


def _judge(place: Place, reading: ValuesRequest | None) -> Verdict | None:
    """None if it is gone. A flaw counts only if the checkpoint has not changed under the check."""
    store, name, _ = place

    def state() -> object:
        return kinds.fingerprint(store, name), place.store.entries()

    try:
        for _attempt in range(_CHECKS_OF_A_CHANGING_CHECKPOINT):
            before = state()
            checkup = examine(store, name, untrusted=True)
            values = checkup.check_values(reading) if reading else ValueFindings()
            if not checkup.problems:
                return _verdict(place, checkup, WHOLE, values)
            unfinished = _is_unfinished(place, checkup)
            time.sleep(_SETTLE_S)  # NeMo deletes file by file
            if name and not store.exists(name) and name not in (store.entries() or ()):  # as a broken link is
                return None
            if unfinished or state() == before:
                return _verdict(place, checkup, UNFINISHED if unfinished else DAMAGED, values)
        raise LoadError("it keeps changing while it is being checked")
    except LoadError as error:
        return Verdict(place, Checkup(DetectedCheckpoint(kinds.MISSING, store)), UNREADABLE, [str(error)])


def _is_unfinished(place: Place, checkup: Checkup) -> bool:
    """True if the save was interrupted before its commit; false if it was committed and damaged later."""
    if not checkup.looks_unfinished or checkup.found.kind.shows_that_save_ended(checkup.found, place.store):
        return False
    return Catalog(place.parent, MegatronNaming()).is_unfinished(place.name, checkup)


def _verdict(place: Place, checkup: Checkup, status: str, values: ValueFindings) -> Verdict:
    verdict, found = Verdict(place, checkup, status, list(checkup.doubts), values), checkup.found
    if not found.kind.is_checkable and not checkup.problems:
        verdict.status = UNKNOWN if found.kind is kinds.UNKNOWN else UNREADABLE
        verdict.notes.append(f"it is {found.kind.description}, which can't be checked")
    if verdict.status == UNKNOWN and (names := sorted(found.names)):
        more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        verdict.notes[-1] += f". It holds {', '.join(names[:_NAMES_SHOWN])}{more}"
    if found.kind.caveat:
        verdict.notes.append(found.kind.caveat)
    if found.marker:
        verdict.status = UNFINISHED
        verdict.notes.append(f"NeMo's marker {found.marker} says that it is not finished")
    return verdict


class _RunFiles:
    """The trackers and the lineage of one directory. `judge` adds to `verdicts`, which go by path."""

    def __init__(
        self,
        result: Survey,
        directory: Directory,
        base: str,
        judge: Callable[[Place], Verdict | None],
        verdicts: Mapping[str, Verdict],
    ) -> None:
        self._result, self._directory, self._judge, self._verdicts = result, directory, judge, verdicts
        self._catalog = Catalog(directory.store, MegatronNaming())
        self._prefix = os.path.join(directory.path, "").removeprefix(base)

    def judge_trackers(self) -> None:
        """They are read last, and what they name by then is checked if it was not found whole before."""
        catalog, result, prefix = self._catalog, self._result, self._prefix
        entries = catalog.run.entries() or {}
        if any(name.startswith(_VERL_STEP) for name in entries) and not catalog.naming.names(catalog.run):
            return self._judge_verls_tracker()
        if (latest := entries.get(DEEPSPEED_TRACKER)) and not (latest.is_directory or latest.is_link):
            catalog = Catalog(catalog.run, DeepSpeedNaming())
        for _ in range(_CHECKS_OF_A_CHANGING_CHECKPOINT):
            tracked = catalog.tracked()
            for name in dict.fromkeys(tracked.named.values()):
                if self._status(name) in (_MISSING, UNFINISHED):
                    self._judge(Place(catalog.run, name, self._path(name)))
            if _MISSING not in map(self._status, tracked.named.values()) or catalog.tracked() == tracked:
                break
        result.problems += tracked.unreadable.values()
        for tracker, name in tracked.named.items():
            self._note_tracker(tracker, name, self._status(name))
        if TEXT_TRACKER in tracked.named and not _stock_reads(
            catalog.run.read(TEXT_TRACKER, MAX_TRACKER_BYTES)
        ):
            result.notes.append(
                f"Megatron without the plugin would exit on {prefix}{TEXT_TRACKER}: "
                "save it as plain ASCII without a BOM, with `release` in lower case"
            )
        if len(set(tracked.named.values())) > 1:
            result.notes.append(
                f"the trackers disagree; a Megatron that reads {prefix}{STATE_TRACKER} follows it"
            )
        if not tracked.named and not tracked.unreadable and catalog.naming.names(catalog.run):
            where = prefix or "this directory"
            result.notes.append(f"there is no tracker, so Megatron would not resume from {where}")

    def note_lines(self) -> None:
        with contextlib.suppress(LoadError):  # the verdicts stand without it
            lineage = self._catalog.recorded()
            # Lightning has no tracker, and without this checkpoint it would start from scratch.
            if lineage.head == _LIGHTNINGS_LAST and not self._catalog.run.exists(lineage.head):
                self._result.problems.append(
                    f"{self._prefix}{lineage.head}, which was saved last, is missing"
                )
            for name in lineage.nodes.keys() - set(lineage.line(lineage.head)):
                if self._status(name) == WHOLE:
                    self._verdicts[self._path(name)].notes.append(
                        "the run went on from another checkpoint, so no resume falls back to it"
                    )

    def _path(self, name: str) -> str:
        return os.path.join(self._directory.path, name)

    def _status(self, name: str) -> str:
        verdict = self._verdicts.get(self._path(name))
        return verdict.status if verdict else _MISSING

    def _judge_verls_tracker(self) -> None:
        """It has Megatron's name, but means `global_step_N`, which holds a checkpoint for each role."""
        tracked = self._catalog.tracked()
        self._result.problems += tracked.unreadable.values()
        for tracker, named in tracked.named.items():
            name = f"{_VERL_STEP}{step_named(named) or 0}"
            if not (roles := self._roles(name)) or any(role.status == UNFINISHED for role in roles):
                self._judge_again(name)  # its save may have ended since
                roles = self._roles(name)
            for role in roles:
                if role.status == UNFINISHED:  # the tracker shows that the save ended
                    role.status = DAMAGED
            is_damaged = any(role.status == DAMAGED for role in roles)
            self._note_tracker(tracker, name, DAMAGED if is_damaged else WHOLE if roles else _MISSING)

    def _roles(self, step: str) -> list[Verdict]:
        """verl deletes a step's roles and leaves its loader's state, which alone is no checkpoint."""
        inside = os.path.join(self._path(step), "")
        found = [verdict for path, verdict in self._verdicts.items() if f"{path}/".startswith(inside)]
        return [] if all(VERL_LOADER_STATE.fullmatch(verdict.place.name) for verdict in found) else found

    def _judge_again(self, step: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            found = discover(self._path(step))
            checkpoints = [place for directory in found.directories for place in directory.checkpoints]
            for place in filter(None, (found.single, *checkpoints, *found.parts)):
                self._judge(place)

    def _note_tracker(self, tracker: str, name: str, status: str) -> None:
        self._result.trackers[self._prefix + tracker] = name
        if status in (DAMAGED, UNFINISHED, _MISSING):
            self._result.problems.append(f"{name}, which {self._prefix}{tracker} names, is {status}")


def _stock_reads(text_tracker: bytes) -> bool:
    return bool(re.fullmatch(rb"\+?[0-9]+|release", text_tracker.strip()))
