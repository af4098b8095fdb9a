"""Judges the checkpoints and trackers at some paths, for `verify` and `inspect`."""

import argparse
import contextlib
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..errors import LoadError, printable
from ..format.trackers import MAX_TRACKER_BYTES, STATE_TRACKER, TEXT_TRACKER
from ..runs.catalog import Catalog
from ..runs.checkup import Checkup, examine
from ..runs.kinds import Found, Kind, fingerprint
from ..runs.namings import MegatronNaming
from ..runs.scan import Findings, Progress
from .discover import Directory, Discovery, Place, discover
from .terminal import progress_bar, say

WHOLE, DAMAGED, UNFINISHED, UNREADABLE = "whole", "damaged", "unfinished", "unreadable"
_CHECKS_OF_A_CHANGING_CHECKPOINT = 5
_SETTLE_S = 0.05
_VERL_STEP = "global_step_"

ReadValues = Callable[[Checkup, Progress], Findings]


@dataclass
class Verdict:
    place: Place
    checkup: Checkup
    status: str = WHOLE
    notes: list[str] = field(default_factory=list)
    values: Findings = field(default_factory=Findings)
    label: str = ""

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
        return 2 if UNREADABLE in statuses or self.is_partial else 0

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
    parser.epilog = "Exit status: 0 all whole, 1 damaged or unfinished, 2 could not check."


def survey(paths: Sequence[str], read_values: ReadValues | None = None) -> Survey:
    """The runs may be saving and deleting meanwhile."""
    found = [discover(path) for path in paths]
    result = Survey(is_of_one=len(found) == 1 and bool(found[0].single))
    directories = {d.store.path: d for discovery in found for d in discovery.directories}
    listed = {place.store.path for directory in directories.values() for place in directory.checkpoints}
    singles = {p.store.path: p for d in found if (p := d.single) and p.store.path not in listed}
    base, total = _base(paths, found), len(listed) + len(singles)

    with progress_bar() as bar:
        task, started = bar.add_task(""), set[str]()

        def judge(place: Place, catalog: Catalog | None) -> Verdict | None:
            label = place.name if result.is_of_one and place.name else place.path.removeprefix(base)
            started.add(place.path)
            bar.reset(task, description=f"{len(started)}/{max(total, len(started))} {printable(label)}")
            verdict = _judge(
                place, catalog, read_values, lambda done, whole: bar.update(task, completed=done, total=whole)
            )
            if verdict:
                verdict.label = label
            return verdict

        for place in singles.values():
            if not (verdict := judge(place, None)):
                raise LoadError(f"{place.path} was deleted while it was being checked")
            result.verdicts.append(verdict)
        runs = [_Run(result, directory, base, judge) for directory in directories.values()]
        for run in runs:
            run.judge_checkpoints()
        for run in runs:
            run.judge_trackers()
            run.note_lines()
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


def _judge(
    place: Place, catalog: Catalog | None, read_values: ReadValues | None, progress: Progress
) -> Verdict | None:
    """None if it is gone. A flaw counts only if the checkpoint has not changed under the check."""
    store, name, _ = place

    def state() -> object:
        return fingerprint(store, name), place.store.entries()

    try:
        for _attempt in range(_CHECKS_OF_A_CHANGING_CHECKPOINT):
            before = state()
            checkup = examine(store, name, untrusted=True)
            values = read_values(checkup, progress) if read_values else Findings()
            checkup.problems += [new for new in dict.fromkeys(values.problems) if new not in checkup.problems]
            if not checkup.problems:
                return _verdict(place, checkup, WHOLE, values)
            unfinished = bool(catalog and name.startswith("iter_") and catalog.is_unfinished(name, checkup))
            time.sleep(_SETTLE_S)  # NeMo deletes file by file
            if name and not store.exists(name) and name not in (store.entries() or ()):  # as a broken link is
                return None
            if unfinished or state() == before:
                return _verdict(place, checkup, UNFINISHED if unfinished else DAMAGED, values)
        raise LoadError("it keeps changing while it is being checked")
    except LoadError as error:
        return Verdict(place, Checkup(Found(Kind.MISSING, store)), UNREADABLE, [str(error)])


def _verdict(place: Place, checkup: Checkup, status: str, values: Findings) -> Verdict:
    verdict, found = Verdict(place, checkup, status, values=values), checkup.found
    if not found.kind.is_checkable:
        verdict.status = UNREADABLE
        verdict.notes.append(f"it is {found.kind.value}, which can't be checked")
    if found.torch_files and found.names:
        verdict.notes.append("Megatron's legacy format lists no files, so a missing rank would not show")
    if found.marker:
        verdict.status = UNFINISHED
        verdict.notes.append(f"NeMo's marker {found.marker} says that it is not finished")
    return verdict


class _Run:
    """One directory's part of a survey."""

    def __init__(
        self,
        result: Survey,
        directory: Directory,
        base: str,
        judge: Callable[[Place, Catalog], Verdict | None],
    ) -> None:
        self._result, self._directory, self._judge = result, directory, judge
        self._catalog = Catalog(directory.store, MegatronNaming())
        self._prefix = os.path.join(directory.path, "").removeprefix(base)
        self._verdicts: dict[str, Verdict] = {}

    def judge_checkpoints(self) -> None:
        for place in self._directory.checkpoints:
            if not self._add(place):
                self._result.notes.append(
                    f"{self._prefix}{place.name} was deleted while it was being checked"
                )

    def judge_trackers(self) -> None:
        """They are read last, and what they name by then is checked if it was not found whole before."""
        catalog, result, prefix = self._catalog, self._result, self._prefix
        entries = catalog.run.entries() or {}
        if any(name.startswith(_VERL_STEP) for name in entries) and not catalog.naming.names(catalog.run):
            return self._judge_verls_tracker()
        for _ in range(_CHECKS_OF_A_CHANGING_CHECKPOINT):
            tracked = catalog.tracked()
            for name in dict.fromkeys(tracked.named.values()):
                if name not in self._verdicts or self._verdicts[name].status == UNFINISHED:
                    self._add(Place(catalog.run, name, os.path.join(self._directory.path, name)))
            if all(name in self._verdicts for name in tracked.named.values()) or catalog.tracked() == tracked:
                break
        result.problems += tracked.unreadable.values()
        for tracker, name in tracked.named.items():
            self._note_tracker(
                tracker, name, self._verdicts[name].status if name in self._verdicts else "missing"
            )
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
            for name in (lineage.nodes.keys() - set(lineage.line(lineage.head))) & self._verdicts.keys():
                if (verdict := self._verdicts[name]).status == WHOLE:
                    verdict.notes.append(
                        "the run went on from another checkpoint, so no resume falls back to it"
                    )

    def _add(self, place: Place) -> bool:
        if verdict := self._judge(place, self._catalog):
            verdicts = self._result.verdicts
            at = next((i for i, old in enumerate(verdicts) if old.place.path == place.path), len(verdicts))
            verdicts[at : at + 1] = [verdict]
            self._verdicts[place.name] = verdict
        return bool(verdict)

    def _judge_verls_tracker(self) -> None:
        """It has Megatron's name, but means `global_step_N`, which holds a checkpoint for each role."""
        tracked = self._catalog.tracked()
        self._result.problems += tracked.unreadable.values()
        for tracker, named in tracked.named.items():
            name = _VERL_STEP + (named.removeprefix("iter_").lstrip("0") or "0")
            inside = os.path.join(self._directory.path, name, "")
            flaws = [
                verdict.status
                for verdict in self._result.verdicts
                if f"{verdict.place.path}/".startswith(inside) and verdict.status in (DAMAGED, UNFINISHED)
            ]
            is_there = self._catalog.run.child(name).entries()
            self._note_tracker(tracker, name, next(iter(flaws), WHOLE if is_there else "missing"))

    def _note_tracker(self, tracker: str, name: str, status: str) -> None:
        self._result.trackers[self._prefix + tracker] = name
        if status not in (WHOLE, UNREADABLE):
            self._result.problems.append(f"{name}, which {self._prefix}{tracker} names, is {status}")


def _stock_reads(text_tracker: bytes) -> bool:
    return bool(re.fullmatch(rb"\+?[0-9]+|release", text_tracker.strip()))
