"""Runs a framework's jobs on real ranks, and reads what they left behind."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from tests.support.faults import ranks_with_our_files as ranks_with_our_files
from tests.support.wandb_file import OfflineRun, read_run

ROOT = Path(__file__).resolve().parents[2]

_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1"}


@dataclass
class Run:
    directory: Path
    statuses: list[int]
    outputs: list[str]
    seen: list[dict[str, Any]]  # what each rank's job noted
    output: Path | None = None

    @property
    def checkpoints(self) -> Path:
        return next(path for path in self.directory.rglob("checkpoints") if path.is_dir())

    @property
    def last(self) -> Path:
        (path,) = [*self.checkpoints.glob("*-last"), *self.checkpoints.glob("*-last.ckpt")]
        return path

    @property
    def names(self) -> set[str]:
        return {path.name for path in self.checkpoints.iterdir()} - {
            "fast_ckpt_log.jsonl",
            "fast_ckpt_lineage.json",
        }

    @property
    def errors(self) -> list[str]:
        """Every rank's, as each must have ended in one."""
        assert all(status == 1 for status in self.statuses), self._tails()
        return [seen["error"] for seen in self.seen]

    @cached_property
    def wandb(self) -> OfflineRun:
        return read_run(self.directory / "wandb")

    def rows(self, key: str = "blocked_s") -> list[dict[str, Any]]:
        """Our W&B rows, without the keys' prefix."""
        rows = self.wandb.rows(f"ckpt/{key}")
        return [{name[5:]: value for name, value in row.items() if name.startswith("ckpt/")} for row in rows]

    def log(self, event: str) -> list[dict[str, Any]]:
        lines = map(json.loads, (self.checkpoints / "fast_ckpt_log.jsonl").read_text().splitlines())
        return [line for line in lines if line["event"] == event]

    def written_to(self, checkpoint: str) -> int:
        """What all ranks really wrote to its data files."""
        counts = [json.loads(path.read_text()) for path in self.output.glob("*.written")]
        return sum(
            n for rank in counts for path, n in rank.items() if f"{path}/".startswith(f"{checkpoint}/")
        )

    def succeeded(self) -> "Run":
        assert not any(self.statuses), self._tails()
        return self

    def copy_to(self, directory: Path) -> "Run":
        """The checkpoints without the logs, for another run to resume from."""
        logs = shutil.ignore_patterns("wandb", "ranks-*", "fast_ckpt_log.jsonl", "events.out.*")
        shutil.copytree(self.directory, directory, symlinks=True, ignore=logs, dirs_exist_ok=True)
        return Run(directory, [], [], [])

    def _tails(self) -> str:
        return "\n".join(output[-4000:] for output in self.outputs)


class Runner:
    def __init__(self, jobs: str) -> None:
        self._server = subprocess.Popen(
            [sys.executable, "-m", "tests.nemo_plugin.rank_server", jobs],
            cwd=ROOT,
            env=os.environ | _ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def __call__(
        self,
        directory: Path,
        job: str = "train",
        *,
        ranks: int = 1,
        plugin: bool = True,
        variables: dict[str, str] | None = None,
        faults: dict[str, Any] | None = None,
        nodes: list[tuple[str, str]] | None = None,
        **options: Any,
    ) -> Run:
        """Calls `job(directory, plugin, seen, **options)` on each rank. Only `plugin` lets it import us."""
        directory.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(directory / "wandb", ignore_errors=True)  # an earlier run's
        output = Path(tempfile.mkdtemp(prefix="ranks-", dir=directory))
        request = {"directory": str(directory), "output": str(output), "job": job, "options": options}
        request |= {"ranks": ranks, "plugin": plugin, "variables": variables or {}, "faults": faults or {}}
        print(json.dumps(request | {"nodes": nodes}), file=self._server.stdin, flush=True)
        answer = self._server.stdout.readline()
        assert answer, "the rank server has ended: see the captured stderr"
        statuses = json.loads(answer)
        outputs = [(output / f"rank{rank}.log").read_text() for rank in range(ranks)]
        seen = [torch.load(path) for path in sorted(output.glob("*.pt"))]
        return Run(directory, statuses, outputs, seen, output)

    def close(self) -> None:
        with self._server, contextlib.suppress(ProcessLookupError):
            os.killpg(self._server.pid, signal.SIGKILL)


def assert_same_weights(run: Run, reference: Run) -> None:
    for seen, expected in zip(run.succeeded().seen, reference.seen, strict=True):
        assert expected["weights"]
        torch.testing.assert_close(seen["weights"], expected["weights"], rtol=0, atol=0)


def assert_logged(run: Run, steps: list[int]) -> None:
    """Every save is in W&B and in the log, once, with the same non-zero figures."""
    rows, lines = run.rows(), run.log("save")
    assert [row["step"] for row in rows] == steps
    assert rows == [{key: line[key] for key in row} for row, line in zip(rows, lines, strict=True)]
    assert all(row[key] > 0 for row in rows for key in ("blocked_s", "durable_s", "write_s"))
    assert all(
        row["bytes"] > 0 or row["step"] == before for before, row in zip([0, *steps], rows, strict=False)
    )


def host_rows(run: Run, key: str) -> list[tuple[int, float]]:
    return [(row.get("trainer/global_step", row["_step"]), row[key]) for row in run.wandb.rows(key)]
