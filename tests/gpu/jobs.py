"""Starts fresh processes, since CUDA does not survive a fork, and ends them within the time limit."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from examples.megatron import run_on_cpu

ROOT = Path(__file__).resolve().parents[2]
RANKS = 2
_LINES_SHOWN, _LINE_LENGTH = 40, 300
# Left over from the user's own jobs, these would change ours.
_NOT_INHERITED = ("FAST_CKPT", "TORCHELASTIC_", "TORCH_NCCL_", "NCCL_HOSTID", "NCCL_COMM_ID", "SLURM_")
_ON_THIS_MACHINE = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET": "Socket",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_DEBUG": "WARN",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
}


class Failure(Exception):
    def __init__(self, cause: str, output: str = "") -> None:
        super().__init__(cause)
        self.output = output


class Jobs:
    def __init__(self, directory: Path, device: str, seconds: float) -> None:
        self.directory, self.device, self.gpus = directory, device, 0
        self._deadline, self._longest_s = time.monotonic() + seconds, seconds / 3

    def run(self, name: str, arguments: Sequence[object], *, is_last: bool = False) -> str:
        """One `python *arguments`, with as many threads as it likes. Returns its standard output."""
        printed = self.directory / f"{name}.out"
        self._run(name, arguments, [{}], printed=printed, limit_s=float("inf") if is_last else None)
        return printed.read_text()

    def run_ranks(
        self,
        name: str,
        arguments: Sequence[object],
        *,
        variables: Mapping[str, str] | None = None,
        may_die: Callable[[int, int], bool] = lambda rank, status: False,
    ) -> None:
        """Not under torchrun, which would end the surviving rank before it could name the dead one."""
        with socket.create_server(("127.0.0.1", 0)) as unused:
            shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(unused.getsockname()[1])}
        shared |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(RANKS))
        shared |= {**run_on_cpu.ENVIRONMENT, **(variables or {})}
        ranks = [shared | self._place(rank) for rank in range(RANKS)]
        self._run(name, arguments, ranks, may_die=may_die)

    def _place(self, rank: int) -> dict[str, str]:
        if self.gpus == 1:  # NCCL refuses two ranks on one GPU, unless it takes them for different hosts
            return {"RANK": str(rank), "LOCAL_RANK": "0", "NCCL_HOSTID": f"test-gpu-{rank}"}
        return {"RANK": str(rank), "LOCAL_RANK": str(rank)}

    def _run(
        self,
        name: str,
        arguments: Sequence[object],
        ranks: list[dict[str, str]],
        *,
        printed: Path | None = None,
        limit_s: float | None = None,
        may_die: Callable[[int, int], bool] = lambda rank, status: False,
    ) -> None:
        deadline = min(self._deadline, time.monotonic() + (limit_s or self._longest_s))
        logs, processes = [self.directory / f"{name}.{rank}.log" for rank in range(len(ranks))], []
        try:
            for log, variables in zip(logs, ranks, strict=True):
                processes.append(_start(arguments, variables, printed or log, log))
            cause = _watch(processes, deadline, may_die)
        finally:
            _end(processes)
        if cause:
            raise Failure(cause, "\n".join(f"--- {log.name}\n{_tail(log)}" for log in logs))


def _start(
    arguments: Sequence[object], variables: dict[str, str], printed: Path, log: Path
) -> subprocess.Popen[bytes]:
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    own = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "COLUMNS": "120",
    }
    with open(printed, "ab") as output, open(log, "ab") as errors:
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=inherited | _ON_THIS_MACHINE | own | variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )


def _watch(
    processes: list[subprocess.Popen[bytes]], deadline: float, may_die: Callable[[int, int], bool]
) -> str:
    """Why the job failed, or nothing."""
    while time.monotonic() < deadline:
        statuses = [process.poll() for process in processes]
        for rank, status in enumerate(statuses):
            if status and not may_die(rank, status):
                return f"{f'rank {rank}' if len(processes) > 1 else 'it'} ended with status {status}"
        if None not in statuses:
            return ""
        time.sleep(0.05)
    return "it ran out of time (see --minutes)"


def _end(processes: list[subprocess.Popen[bytes]]) -> None:
    """A rank answers SIGTERM with its threads' stacks, which show where it hung."""
    for ending in (signal.SIGTERM, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, ending)
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(3)


def _tail(log: Path) -> str:
    lines = log.read_text(errors="replace").splitlines()[-_LINES_SHOWN:]
    return "\n".join(line[:_LINE_LENGTH] for line in lines)
