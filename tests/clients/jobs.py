"""Starts the jobs in scripts/ as a user would, and looks at what they leave."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tests.support.faults import assert_our_writer_ran
from tests.support.tensors import bits

SCRIPTS = Path(__file__).parent / "scripts"
RANKS = 2
ON, OFF = {"FAST_CKPT": "1"}, {}
SAVED_STEPS = [10, 20]

TORCHRUN = [
    *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]
_QUIET_AND_OFFLINE = {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore", "HF_HUB_OFFLINE": "1"}


@dataclass(frozen=True)
class Job:
    """A job that has ended."""

    run: Path
    directory: Path
    output: str
    #: The lines that it added to the run's log.
    records: list[dict[str, Any]]

    def values(self) -> list[dict[str, Any]]:
        """Each rank's state, in a form that compares bit for bit."""
        states = [torch.load(self.directory / "values" / f"rank{rank}.pt") for rank in range(RANKS)]
        assert all(any(map(torch.is_tensor, state.values())) for state in states)
        return [
            {key: bits(value) if torch.is_tensor(value) else value for key, value in state.items()}
            for state in states
        ]

    def logged(self) -> list[tuple[str, int, str]]:
        """Each record's event, step, and path within the run. Alerts depend on the machine's load."""
        return [
            (record["event"], record["step"], os.path.relpath(record["path"], self.run))
            for record in self.records
            if record["event"] != "alert"
        ]

    def saves(self) -> list[dict[str, Any]]:
        return [record for record in self.records if record["event"] == "save"]

    def announcements(self) -> int:
        return len(re.findall(r"fast-ckpt: on\b", self.output))


def launch(
    script: str, run: Path, action: str, *mode: str, variables: dict[str, str], launcher: list[str] = TORCHRUN
) -> Job:
    directory = Path(tempfile.mkdtemp(prefix=action, dir=run.parent))
    earlier = len(_read_log(run))
    command = [*launcher, SCRIPTS / script, run, directory / "values", action, *mode]
    # Ray keeps a token under HOME.
    environment = os.environ | _QUIET_AND_OFFLINE | {"HOME": str(directory)} | variables
    with (directory / "output").open("w+") as output:
        process = subprocess.Popen(
            command, cwd=directory, env=environment, stdout=output, stderr=output, start_new_session=True
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(240)
        finally:
            _end(process)
        output.seek(0)
        text = output.read()
    assert process.returncode == 0, text
    return Job(run, directory, text, _read_log(run)[earlier:])


def _end(process: subprocess.Popen) -> None:
    process.terminate()  # torchrun's ranks have sessions of their own, so it has to end them itself.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(40)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _read_log(run: Path) -> list[dict[str, Any]]:
    path = run / "fast_ckpt_log.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


assert_we_wrote = assert_our_writer_ran


def report(run: Path) -> dict[str, Any]:
    """What `fast-ckpt report RUN` says of the one run."""
    command = [Path(sys.executable).with_name("fast-ckpt"), "report", run, "--json"]
    (found,) = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["runs"]
    return found
