"""Judges the checkpoints and trackers at a path, for `verify` and `inspect`."""

import argparse
import contextlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import DamagedCheckpointError, LoadError
from ..format.metadata import METADATA
from ..format.trackers import STATE_TRACKER, TEXT_TRACKER, Position
from ..runs import trackers
from ..runs.checkup import FORMAT_FILE, Checkup, examine, examine_file, run_config_problems
from .discover import Found, discover
from .file_tensors import check_values
from .terminal import printable, progress_bar, say

WHOLE, DAMAGED, UNFINISHED, UNREADABLE = "whole", "damaged", "unfinished", "unreadable"
_PRE_ZIP_TORCH_MAGIC = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"


@dataclass
class Verdict:
    found: Found
    status: str = WHOLE
    checkup: Checkup = field(default_factory=Checkup)
    notes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self.found.path))

    def as_json(self) -> dict[str, Any]:
        problems = [problem._asdict() for problem in self.checkup.problems]
        return {
            "path": str(self.found.path),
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
    checkpoints, run = discover(path)
    result = Survey(run)
    named = _read_trackers(result, run) if run else []
    # Only a save that began after the last commit may simply not have ended yet.
    ahead = [
        position.name
        for position in (trackers.positions(str(run)) if run and not result.problems else [])
        if all(position > other for other in named)
    ]
    with progress_bar() as bar:
        task = bar.add_task("")
        for number, found in enumerate(checkpoints, 1):
            bar.reset(task, description=f"{number}/{len(checkpoints)} {printable(found.path.name)}")
            verdict = _judge(
                found, contents, lambda done, total: bar.update(task, completed=done, total=total)
            )
            uncommitted = not found.torch_files and not os.path.lexists(found.data / METADATA)
            if verdict.status == DAMAGED and uncommitted and found.path.name in ahead:
                verdict.status = UNFINISHED
            result.verdicts.append(verdict)
    _judge_trackers(result)
    return result


def _judge(found: Found, contents: bool, progress: Callable[[int, int], None]) -> Verdict:
    verdict = Verdict(found)
    try:
        _refuse_other_formats(found)
        if not found.torch_files:
            verdict.checkup = examine(str(found.data), contents=contents, untrusted=True, progress=progress)
            verdict.checkup.problems += run_config_problems(str(found.data), untrusted=True)
        for file in found.torch_files:
            checkup = examine_file(str(file), contents=False)
            if contents and not checkup.problems:
                checkup = check_values(file, progress)
            name = str(file.relative_to(found.data))
            verdict.checkup.problems += [problem._replace(file=name) for problem in checkup.problems]
            verdict.checkup.unchecked += checkup.unchecked
        verdict.status = DAMAGED if verdict.checkup.problems else WHOLE
    except LoadError as error:
        verdict.status = UNREADABLE
        verdict.notes.append(str(error))
    if found.torch_files and found.path.is_dir():
        verdict.notes.append("Megatron's legacy format lists no files, so a missing rank would not show")
    if found.marker:
        verdict.status = UNFINISHED
        verdict.notes.append(f"NeMo's marker {found.marker.name} says that it is not finished")
    return verdict


def _refuse_other_formats(found: Found) -> None:
    """What we can't read must not be called damaged."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        if not found.torch_files and json.loads(_head(found.data / FORMAT_FILE))["sharded_backend"] == "zarr":
            raise LoadError("it is in Megatron's zarr format, which can't be checked")
        if found.torch_files and _head(found.torch_files[0]).startswith(_PRE_ZIP_TORCH_MAGIC):
            raise LoadError("it is in torch's old format without CRCs, which can't be checked")


def _head(path: Path) -> bytes:
    if not path.is_file():  # opening a pipe would hang
        return b""
    with path.open("rb") as file:
        return file.read(4096)


def _read_trackers(result: Survey, run: Path) -> list[Position]:
    named = []
    for name in (STATE_TRACKER, TEXT_TRACKER):
        try:
            if position := trackers.read_tracker(str(run), name):
                named.append(position)
                result.trackers[name] = position.name
        except DamagedCheckpointError as error:
            result.problems.append(str(error))
    if TEXT_TRACKER in result.trackers and not _stock_reads(run / TEXT_TRACKER):
        result.notes.append(
            f"Megatron without the plugin would exit on {TEXT_TRACKER}: "
            "save it as plain ASCII without a BOM, with `release` in lower case"
        )
    if len(set(named)) > 1:
        result.notes.append(f"the trackers disagree; a Megatron that reads {STATE_TRACKER} follows it")
    if not named and not result.problems and trackers.positions(str(run)):
        result.notes.append("there is no tracker, so Megatron would not resume from this directory")
    return named


def _stock_reads(text_tracker: Path) -> bool:
    return bool(re.fullmatch(rb"\+?[0-9]+|release", _head(text_tracker).strip()))


def _judge_trackers(result: Survey) -> None:
    statuses = {verdict.name: verdict.status for verdict in result.verdicts}
    for tracker, name in result.trackers.items():
        if (status := statuses.get(name, "missing")) not in (WHOLE, UNREADABLE):
            result.problems.append(f"{name}, which {tracker} names, is {status}")
