"""The one file to paste into a bug."""

import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

from .jobs import ROOT

PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"
_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH|PROXY", re.IGNORECASE)
_SHORTEST_SECRET = 6


@dataclass
class Result:
    name: str
    outcome: str
    note: str = ""
    output: str = ""


class Report:
    def __init__(self, path: Path, device: str, expected: list[str]) -> None:
        self.results: list[Result] = []
        self._path, self._device, self._expected = path, device, expected
        self._facts: dict[str, str] = {}
        self._missing: list[str] = []

    def describe(self, facts: dict[str, str], missing: list[str]) -> None:
        self._facts, self._missing = facts, missing

    def add(self, result: Result) -> None:
        self.results.append(result)

    def write(self, seconds: float) -> None:
        found = {result.name: result for result in self.results}
        results = [found.get(name, Result(name, NOT_RUN, "the run ended first")) for name in self._expected]
        outcomes = [result.outcome for result in results]
        counts = ", ".join(f"{outcomes.count(kind)} {kind.lower()}" for kind in (PASSED, FAILED, NOT_RUN))
        parts = [
            f"# fast-ckpt on {self._device}: {counts}, in {seconds:.0f} s",
            "\n".join(f"- {name}: {value}" for name, value in self._facts.items()),
            *(f"Missing: {what}" for what in self._missing),
            "\n".join(["| Scenario | Result | |", "|---|---|---|", *map(_row, results)]),
            *(f"## {r.name}\n\n````text\n{r.output.rstrip()}\n````" for r in results if r.output),
        ]
        self._path.write_text(anonymous("\n\n".join(filter(None, parts))) + "\n")


def _row(result: Result) -> str:
    return f"| {result.name} | {result.outcome} | {' '.join(result.note.replace('|', '/').split())} |"


def anonymous(text: str) -> str:
    """Nothing collects the environment, but a failure's output may quote it."""
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "<secret>")
    for path, short in ((str(ROOT), "."), (os.path.expanduser("~"), "~")):
        if path != "/":
            text = text.replace(f"{path}/", f"{short}/")
    host = socket.gethostname()
    names = "|".join(map(re.escape, (host, host.partition(".")[0])))
    return re.sub(rf"(?<![\w.-])({names})(?![\w-])", "<host>", text)
