"""Runs the example's real `pretrain()` on gloo ranks, and reads what the run left behind."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

from examples.megatron import run_on_cpu
from tests.support.faults import ranks_with_our_files
from tests.support.wandb_file import OfflineRun, read_run

ROOT = Path(__file__).resolve().parents[2]
RANKS = 2
TEXT_TRACKER, STATE_TRACKER = "latest_checkpointed_iteration.txt", "latest_train_state.pt"
TIMES = ("blocked_s", "durable_s", "write_s")


def megatron_release() -> tuple[int, ...]:
    return tuple(int(part) for part in version("megatron-core").split(".")[:2])


def json_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


@dataclass
class Run:
    directory: Path
    statuses: list[int]
    outputs: list[str]

    @property
    def checkpoints(self) -> Path:
        return self.directory / "checkpoints"

    @property
    def output(self) -> str:
        return "\n".join(self.outputs)

    @cached_property
    def wandb(self) -> OfflineRun:
        return read_run(self.directory / "wandb")

    @property
    def losses(self) -> dict[int, float]:
        return {row["_step"]: row["lm loss"] for row in self.wandb.rows("lm loss")}

    @property
    def saves(self) -> list[dict[str, Any]]:
        """Our W&B rows, without the keys' prefix."""
        rows = self.wandb.rows("ckpt/blocked_s")
        return [{key[5:]: value for key, value in row.items() if key.startswith("ckpt/")} for row in rows]

    @property
    def saved_steps(self) -> list[int]:
        return [save["step"] for save in self.saves]

    @property
    def steps_on_disk(self) -> list[int]:
        return sorted(int(path.name.removeprefix("iter_")) for path in self.checkpoints.glob("iter_*"))

    @property
    def tracked_step(self) -> int:
        return int((self.checkpoints / TEXT_TRACKER).read_text())

    def checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"iter_{step:07d}"

    def log(self, event: str) -> list[dict[str, Any]]:
        return [
            line for line in json_lines(self.checkpoints / "fast_ckpt_log.jsonl") if line["event"] == event
        ]

    def observed(self, *kinds: str) -> list[dict[str, Any]]:
        """What tests/training/probes.py saw on all ranks, in the order in which it happened."""
        return [event for event in json_lines(self.directory / "observed.jsonl") if event["kind"] in kinds]

    def succeeded(self) -> "Run":
        assert not any(self.statuses), "\n".join(output[-5000:] for output in self.outputs)
        return self


def trackers_in(checkpoints: Path) -> list[Path]:
    return [path for name in (TEXT_TRACKER, STATE_TRACKER) if (path := checkpoints / name).exists()]


ranks_that_wrote_with_our_writer = ranks_with_our_files


class Pretrain:
    """Forks each run's ranks from one process that has imported Megatron, which is most of a run's time."""

    def __init__(self) -> None:
        self._server = subprocess.Popen(
            [sys.executable, "-m", "tests.training.rank_server"],
            cwd=ROOT,
            env=os.environ | run_on_cpu.ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __call__(
        self,
        directory: Path,
        arguments: str = "",
        *,
        plugin: bool = True,
        script: Path | None = None,
        variables: Mapping[str, str] | None = None,
        ranks: int = RANKS,
        nodes: list[tuple[str, str]] | None = None,
        **faults: Any,
    ) -> Run:
        """Runs `python [-m megatron_plugin] SCRIPT ...` on each rank. For `faults`, see `probes.install`.

        `nodes` has a disk and its mount point for each rank.
        """
        ranks = len(nodes) if nodes else ranks
        directory.mkdir(parents=True, exist_ok=True)
        command = [
            *(["-m", "megatron_plugin"] if plugin else []),
            str(script or run_on_cpu.pretrain_script()),
            *run_on_cpu.pretrain_arguments(directory),
            *shlex.split(arguments),
        ]
        job = {
            "directory": str(directory),
            "ranks": ranks,
            "nodes": nodes,
            "command": command,
            "faults": faults,
        }
        print(json.dumps(job | {"variables": variables or {}}), file=self._server.stdin, flush=True)
        statuses = json.loads(self._server.stdout.readline())
        outputs = [(directory / f"rank{rank}.log").read_text() for rank in range(ranks)]
        return Run(directory, statuses, outputs)

    def resume_with_stock(self, checkpoints: Path, directory: Path, step: int, arguments: str = "") -> Run:
        """Trains on from a run's checkpoint of `step`, in processes that can't import the plugin."""
        arguments += f" --load {shlex.quote(str(checkpoints))} --ckpt-step {step} --save ''"
        return self(directory, arguments, plugin=False, hide_plugin=True).succeeded()

    def close(self) -> None:
        with self._server, contextlib.suppress(ProcessLookupError):
            os.killpg(self._server.pid, signal.SIGKILL)
