"""`fast-ckpt report`: what checkpointing cost one or more runs, from their JSON Lines logs."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...config import values
from ...errors import FastCkptError
from ...util.paths import absolute
from ..options import typed
from ..terminal import printable, say, show_json, show_table
from . import advice, content, page
from .log import read_log
from .runs import Run, runs_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN_DIR", help="a run's directory or URL, or its log")
    parser.add_argument(
        "--html",
        nargs="?",
        type=Path,
        const=Path("fast_ckpt_report.html"),
        metavar="FILE",
        help="also write one self-contained page with plots (default: %(const)s)",
    )
    parser.add_argument(
        "--mtbf",
        type=typed(values.duration),
        metavar="TIME",
        help="the job's mean time between failures, such as 8h: recommends a save interval",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def run(arguments: argparse.Namespace) -> int:
    logs = [read_log(path) for path in arguments.runs]
    runs = [run for log, name in zip(logs, _names(arguments.runs), strict=True) for run in runs_of(log, name)]
    if arguments.html:
        if arguments.html.suffix.lower() not in (".html", ".htm"):  # `--html a b` must not overwrite a log
            raise FastCkptError(f"--html takes the name of an .html file to write, not {arguments.html}")
        arguments.html.write_text(page.render(runs, arguments.mtbf), encoding="utf-8")
    if arguments.json:
        for log in logs:  # whoever picks one figure from the JSON should still hear of it
            for note in log.notes:
                print(printable(f"fast-ckpt: warning: {log.path}: {note}"), file=sys.stderr)
        show_json({"runs": [_as_json(run, runs, arguments.mtbf) for run in runs]})
        return 0
    header, *rows = content.table(runs)
    show_table(header, rows)
    for run in runs:
        say()
        say(run.name, "bold")
        for sentence in content.findings(run, runs, arguments.mtbf):
            say(f"  {sentence}")
        for warning in content.warnings(run):
            say(f"  {warning}", "yellow")
    if arguments.html:
        say()
        say(f"Wrote {arguments.html}")
    return 0


def _names(paths: Sequence[str]) -> list[str]:
    """The paths without the beginning and the end that they all share."""
    parts = [Path(absolute(path)).parts for path in paths]
    if len(set(parts)) == 1:
        return [path[-1] for path in parts]
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        while min(map(len, parts)) > 1 and len({path[end] for path in parts}) == 1:
            parts = [path[rest] for path in parts]
    return ["/".join(path) for path in parts]


def _as_json(run: Run, runs: Sequence[Run], mtbf_s: float | None) -> dict[str, Any]:
    advised = advice.interval(run, mtbf_s) if mtbf_s else None
    return {
        "name": run.name,
        "backend": run.backend or None,
        "asynchronous": run.asynchronous,
        **run.figures,
        "interval": advised._asdict() if advised else None,
        "findings": content.findings(run, runs, mtbf_s),
        "warnings": content.warnings(run),
    }
