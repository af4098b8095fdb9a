"""Runs the plugin on this machine's GPUs with the Python that starts it, and writes one report.

It installs nothing, and needs no network. The status is 1 if a scenario failed, and 2 if it can't start.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from . import scenarios
from .jobs import ROOT, Failure, Jobs
from .report import FAILED, Report


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="cpu: the same on gloo")
    parser.add_argument("--directory", type=Path, default=ROOT / "build", help="the storage to save to")
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-report.md")
    parser.add_argument("--minutes", type=float, default=9.5, help="for everything (default %(default)s)")
    parser.add_argument("--only", nargs="+", choices=scenarios.ALL, default=scenarios.ALL, metavar="SCENARIO")
    return parser.parse_args()


def check(options: argparse.Namespace, jobs: Jobs, report: Report) -> int:
    print("Looking at this environment ...", flush=True)
    try:
        jobs.run("machine", ["-m", "tests.gpu.machine", options.device, jobs.directory / "machine.json"])
        machine = json.loads((jobs.directory / "machine.json").read_text())
    except Failure as failure:
        machine = {"facts": {}, "missing": [f"an environment that imports: {failure}\n{failure.output}"]}
    report.describe(machine["facts"], machine["missing"])
    if machine["missing"]:
        print(f"{sys.executable} lacks:", *machine["missing"], sep="\n- ", file=sys.stderr)
        print("To use another environment: make test-gpu PYTHON=/path/to/python", file=sys.stderr)
        return 2
    jobs.gpus = machine["gpus"]
    for result in scenarios.run(options.only, jobs, machine):
        print(f"{result.name}: {result.outcome}. {result.note}".strip(), flush=True)
        report.add(result)
    return int(any(result.outcome == FAILED for result in report.results))


def main() -> int:
    options, started = parse_arguments(), time.monotonic()
    for directory in (options.directory, options.report.parent):
        directory.mkdir(parents=True, exist_ok=True)
    report = Report(options.report, options.device, [name for name in scenarios.ALL if name in options.only])
    try:
        with tempfile.TemporaryDirectory(prefix="test-gpu-", dir=options.directory.resolve()) as scratch:
            return check(options, Jobs(Path(scratch), options.device, 60 * options.minutes), report)
    finally:
        report.write(time.monotonic() - started)
        print(f"The report is in {options.report}")


if __name__ == "__main__":
    sys.exit(main())
