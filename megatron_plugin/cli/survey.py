"""Judges the checkpoints and trackers at a path, for `verify` and `inspect`."""

import argparse
import contextlib
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import LoadError, printable
from ..format.trackers import MAX_TRACKER_BYTES, STATE_TRACKER, TEXT_TRACKER
from ..runs.catalog import Catalog
from ..runs.checkup import Checkup, Progress, examine
from ..runs.kinds import Found, Kind, fingerprint
from ..runs.namings import MegatronNaming
from .discover import discover, place_of
from .terminal import progress_bar, say

WHOLE, DAMAGED, UNFINISHED, UNREADABLE = "whole", "damaged", "unfinished", "unreadable"
_CHECKS_OF_A_CHANGING_CHECKPOINT = 5
_SETTLE_S = 0.05


@dataclass
class Verdict:
    path: Path
    checkup: Checkup
    status: str = WHOLE
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return place_of(self.path)[1]

    def as_json(self) -> dict[str, Any]:
        problems = [problem._asdict() for problem in self.checkup.problems]
        return {
            "path": str(self.path),
            "status": self.status,
            "problems": problems,
            "notes": self.notes,
        }


@dataclass
class Survey:
    run: Path | None
    verdicts: list[Verdict] = field(default_factory=list)
    trackers: dict[str, str] = field(default_factory=dict)  # the checkpoint that each names
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def exit_status(self) -> int:
        statuses = {verdict.status for verdict in self.verdicts}
        return 1 if self.problems or statuses & {DAMAGED, UNFINISHED} else 2 if UNREADABLE in statuses else 0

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
                say(f"{verdict.name}: {problem}", "red")
            for note in verdict.notes:
                say(f"{verdict.name}: {note}", "yellow")

    def show_run_findings(self) -> None:
        for tracker, name in self.trackers.items():
            say(f"{tracker} names {name}")
        for text in self.problems:
            say(text, "red")
        for note in self.notes:
            say(note, "yellow")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a checkpoint's directory or file, or a run's directory")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.epilog = "Exit status: 0 all whole, 1 damaged or unfinished, 2 could not check."


def survey(path: Path, *, contents: bool) -> Survey:
    """The run may be saving and deleting meanwhile."""
    checkpoints, run = discover(path)
    result = Survey(run)
    catalog = Catalog(place_of(run / "any")[0], MegatronNaming()) if run else None
    with progress_bar() as bar:
        task = bar.add_task("")

        def judge(checkpoint: Path) -> Verdict | None:
            bar.reset(
                task,
                description=f"{len(result.verdicts) + 1}/{len(checkpoints)} {printable(checkpoint.name)}",
            )
            return _judge(
                checkpoint,
                catalog,
                contents,
                lambda done, total: bar.update(task, completed=done, total=total),
            )

        for checkpoint in checkpoints:
            if verdict := judge(checkpoint):
                result.verdicts.append(verdict)
            elif run:
                result.notes.append(f"{checkpoint.name} was deleted while it was being checked")
            else:
                raise LoadError(f"{checkpoint} was deleted while it was being checked")
        if run and catalog:
            _judge_trackers(result, catalog, lambda name: judge(run / name))
            _note_lines(result, catalog)
    return result


def _judge(path: Path, catalog: Catalog | None, contents: bool, progress: Progress) -> Verdict | None:
    """None if it is gone. A flaw counts only if the checkpoint has not changed under the check."""
    store, name = place_of(path)

    def state() -> object:
        return fingerprint(store, name), store.child(name).entries()

    try:
        for _ in range(_CHECKS_OF_A_CHANGING_CHECKPOINT):
            before = state()
            checkup = examine(store, name, contents=contents, untrusted=True, progress=progress)
            if not checkup.problems:
                return _verdict(path, checkup, WHOLE)
            unfinished = bool(catalog and name.startswith("iter_") and catalog.is_unfinished(name, checkup))
            time.sleep(_SETTLE_S)  # NeMo deletes file by file
            if not store.exists(name) and not path.is_symlink():
                return None
            if unfinished or state() == before:
                return _verdict(path, checkup, UNFINISHED if unfinished else DAMAGED)
        raise LoadError("it keeps changing while it is being checked")
    except LoadError as error:
        return Verdict(path, Checkup(Found(Kind.MISSING, store)), UNREADABLE, [str(error)])


def _verdict(path: Path, checkup: Checkup, status: str) -> Verdict:
    verdict, found = Verdict(path, checkup, status), checkup.found
    if not found.kind.is_checkable:
        verdict.status = UNREADABLE
        verdict.notes.append(f"it is {found.kind.value}, which can't be checked")
    if found.torch_files and path.is_dir():
        verdict.notes.append("Megatron's legacy format lists no files, so a missing rank would not show")
    if found.marker:
        verdict.status = UNFINISHED
        verdict.notes.append(f"NeMo's marker {found.marker} says that it is not finished")
    return verdict


def _judge_trackers(result: Survey, catalog: Catalog, judge: Callable[[str], Verdict | None]) -> None:
    """They are read last, and what they name by then is checked if it was not found whole before."""
    for _ in range(_CHECKS_OF_A_CHANGING_CHECKPOINT):
        tracked, verdicts = catalog.tracked(), {verdict.name: verdict for verdict in result.verdicts}
        for name in dict.fromkeys(tracked.named.values()):
            if name not in verdicts or verdicts[name].status == UNFINISHED:
                verdicts |= {name: verdict} if (verdict := judge(name)) else {}
        result.verdicts = list(verdicts.values())
        if all(name in verdicts for name in tracked.named.values()) or catalog.tracked() == tracked:
            break
    result.trackers = tracked.named
    result.problems += tracked.unreadable.values()
    for tracker, name in tracked.named.items():
        if (status := verdicts[name].status if name in verdicts else "missing") not in (WHOLE, UNREADABLE):
            result.problems.append(f"{name}, which {tracker} names, is {status}")
    if TEXT_TRACKER in tracked.named and not _stock_reads(catalog.run.read(TEXT_TRACKER, MAX_TRACKER_BYTES)):
        result.notes.append(
            f"Megatron without the plugin would exit on {TEXT_TRACKER}: "
            "save it as plain ASCII without a BOM, with `release` in lower case"
        )
    if len(set(tracked.named.values())) > 1:
        result.notes.append(f"the trackers disagree; a Megatron that reads {STATE_TRACKER} follows it")
    if not tracked.named and not tracked.unreadable and catalog.naming.names(catalog.run):
        result.notes.append("there is no tracker, so Megatron would not resume from this directory")


def _note_lines(result: Survey, catalog: Catalog) -> None:
    with contextlib.suppress(LoadError):  # the verdicts stand without it
        lineage = catalog.recorded()
        current = set(lineage.line(lineage.head))
        for verdict in result.verdicts:
            if verdict.status == WHOLE and verdict.name in lineage.nodes.keys() - current:
                verdict.notes.append("the run went on from another checkpoint, so no resume falls back to it")


def _stock_reads(text_tracker: bytes) -> bool:
    return bool(re.fullmatch(rb"\+?[0-9]+|release", text_tracker.strip()))
