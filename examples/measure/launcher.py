"""Runs one section's commands in the environments that noxfile.py builds, and keeps what they print."""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_NOX = (ROOT / ".nox").resolve()
# Each has a Python, and directories of .nox on its path. The driver itself runs in `training`.
_ENVIRONMENTS = {
    "training": (Path(sys.executable), ()),
    "peers": (Path(sys.executable), ("peers", "nvrx")),
    "cloud": (Path(sys.executable), ("cloud",)),
    "cloud-peers": (Path(sys.executable), ("peers", "cloud")),
    "bridge": (Path(sys.executable), ("bridge", "nvrx", "cloud")),
    "nemo2": (_NOX / "nemo2/bin/python", ()),
    "trainers": (_NOX / "trainers/bin/python", ()),
}
_OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "GLOO_SOCKET_IFNAME": "lo"}
_HUNG_S, _CLEANUP_S = 420, 30


@dataclass
class Launcher:
    scratch: Path
    output: Path
    quick: bool
    # These fail the section without costing it its table, as a peer that did not run does.
    problems: list[str] = field(default_factory=list)

    def run(
        self, environment: str, module: str, *arguments: str | Path, variables: Mapping[str, str] = os.environ
    ) -> str:
        """Return the module's stdout, which is also kept in `output`, beside its stderr."""
        python, beside = _ENVIRONMENTS[environment]
        # The figures are for default settings.
        variables = {name: value for name, value in variables.items() if not name.startswith("FAST_CKPT")}
        variables |= _OFFLINE | {
            "PATH": os.pathsep.join([str(python.parent), os.environ["PATH"], str(_NOX / "servers/bin")]),
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT, *(_NOX / name for name in beside)])),
        }
        command = [str(python), "-m", module, *map(str, arguments)]
        printed = self.output / f"{len(list(self.output.glob('*.out'))) + 1}.out"
        log = printed.with_suffix(".log")
        with open(printed, "w") as stdout, open(log, "w") as stderr:
            print(shlex.join(command), file=stderr, flush=True)
            job = subprocess.Popen(
                command, cwd=ROOT, env=variables, stdout=stdout, stderr=stderr, process_group=0
            )
            try:
                job.wait(_HUNG_S)
            finally:
                _end(job)
        if job.returncode:
            raise RuntimeError(f"status {job.returncode}; {log} ends:\n{log.read_text()[-2000:]}")
        return printed.read_text()


def _end(job: subprocess.Popen[bytes]) -> None:
    """Interrupt the job first, so that it unmounts what it mounted. Then kill whatever it left running."""
    job.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        job.wait(_CLEANUP_S)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(job.pid, signal.SIGKILL)
    job.wait()
