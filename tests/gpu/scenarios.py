"""Runs each scenario's jobs, and judges them. Imports neither torch nor Megatron.

- `round_trip`, `single_file`: every dtype and layout comes back to the bit, from Megatron's own reader too.
- `streams`: `prepare` pins memory. An async save sees another stream's unfinished work, and no later
  change.
- `fp8`: Transformer Engine's fp8 weight is saved dequantized, and loads. It needs capability 8.9.
- `replicas`: posing as two nodes, each rank reads half of a checkpoint and gets the rest over NCCL, in 16
  MiB of GPU memory. Damage raises on both.
- `pickles`: objects of 40 MiB are gathered, scattered and broadcast in 8 MiB of GPU memory.
- `failing_rank`, `hung_storage`: both ranks raise and name the cause, nothing is committed, and the next
  save works.
- `hung_rank`: our timeout names the rank, and training's communicator still works.
- `dead_rank`: the survivor names it, and the previous checkpoint is unchanged.
- `pretrain_sync`, `pretrain_async`: `pretrain()` resumes, with either reader, to the same weights and
  moments, and to losses within 1%. They need megatron-core 0.17.
- `benchmark`: `fast-ckpt bench --device cuda` runs on one rank.

The scenarios before `pretrain_sync` set `TORCH_NCCL_ASYNC_ERROR_HANDLING=0`. In a real job, torch's
watchdog or torchrun may end the survivors of a dead rank before they name it. `make test-long` runs the
same code on gloo, with `--device cpu`.
"""

import json
import math
import shlex
import signal
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from examples.megatron import run_on_cpu

from .jobs import RANKS, Failure, Jobs
from .report import FAILED, NOT_RUN, PASSED, Result

# Functions of two_ranks.py. The last leaves one rank.
ON_TWO_RANKS = (
    *("round_trip", "streams", "single_file", "fp8", "replicas", "pickles"),
    *("failing_rank", "hung_storage", "hung_rank", "dead_rank"),
)
PRETRAIN = ("pretrain_sync", "pretrain_async")
ALL = (*ON_TWO_RANKS, *PRETRAIN, "benchmark")

_STEPS, _INTERVAL = 9, 3
# The state that a resume starts from must be the same to the bit. A GPU's kernels need not repeat themselves.
_LOSS_TOLERANCE = {"cpu": 0.0, "cuda": 0.01}


def run(names: Collection[str], jobs: Jobs, machine: dict[str, Any]) -> Iterator[Result]:
    obstacles = {"fp8": machine["no_fp8"], **dict.fromkeys(PRETRAIN, machine["no_pretrain"])}
    yield from (Result(name, NOT_RUN, why) for name, why in obstacles.items() if why and name in names)
    names = [name for name in ALL if name in names and not obstacles.get(name)]
    yield from _on_two_ranks([name for name in names if name in ON_TWO_RANKS], jobs)
    pretrain = _Pretrain(jobs, machine)
    others: dict[str, Callable[[], tuple[str, str]]] = {
        "pretrain_sync": pretrain.ours_resumes_from_a_sync_save,
        "pretrain_async": pretrain.stock_resumes_from_an_async_save,
        "benchmark": lambda: _benchmark(jobs),
    }
    for name in (name for name in names if name in others):
        try:
            yield Result(name, PASSED, *others[name]())
        except Failure as failure:
            yield Result(name, FAILED, str(failure), failure.output)


def _on_two_ranks(names: list[str], jobs: Jobs) -> Iterator[Result]:
    """They share one job, and after a failure the rest get another."""

    def survivors(name: str) -> range:
        return range(1 if name == "dead_rank" else RANKS)

    def may_die(rank: int, status: int) -> bool:
        return (rank, status) == (1, -signal.SIGKILL) and (jobs.directory / "dead_rank.killed").exists()

    while names:
        failure = Failure("its ranks ended without running it")
        try:
            jobs.run_ranks(
                names[0],
                ["-m", "tests.gpu.two_ranks", jobs.device, jobs.directory, *names],
                # Or torch's watchdog, which ends a process whose link broke, would race with our error.
                variables={"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"},
                may_die=may_die,
            )
        except Failure as error:
            failure = error
        if not (jobs.directory / names[0]).exists():  # the ranks never met, and would not the next time
            yield Result(names[0], FAILED, f"the ranks did not start: {failure}", failure.output)
            yield from (Result(name, NOT_RUN, "the ranks did not start") for name in names[1:])
            return
        while names:
            notes = [jobs.directory / f"{names[0]}.{rank}.passed" for rank in survivors(names[0])]
            if not all(note.exists() for note in notes):
                yield Result(names.pop(0), FAILED, str(failure), failure.output)
                break
            yield Result(names.pop(0), PASSED, notes[0].read_text())


class _Pretrain:
    """Three jobs: sync saves; async saves after our resume from step 3; stock's resume from their step 6."""

    def __init__(self, jobs: Jobs, machine: dict[str, Any]) -> None:
        self._jobs, self._machine = jobs, machine
        self._runs: dict[str, list[Any] | Failure] = {}

    def ours_resumes_from_a_sync_save(self) -> tuple[str, str]:
        return self._compare(self._sync(), self._async(), 3, "Our reader")

    def stock_resumes_from_an_async_save(self) -> tuple[str, str]:
        saver = self._async()
        resumed = self._train("stock", "--load", self._jobs.directory / "async", "--ckpt-step=6")
        return self._compare(saver, resumed, 6, "Stock's reader")

    def _sync(self) -> list[Any]:
        run = self._train("sync", "--fast-ckpt", "--save", self._jobs.directory / "sync")
        _check_saves(self._jobs.directory / "sync", [3, 6, 9], asynchronous=False)
        return run

    def _async(self) -> list[Any]:
        self._sync()
        source, target = self._jobs.directory / "sync", self._jobs.directory / "async"
        run = self._train(
            "async", "--fast-ckpt", "--async-save", "--load", source, "--ckpt-step=3", "--save", target
        )
        _check_saves(target, [6, 9], asynchronous=True)
        if [load["step"] for load in _logged(target, "load")] != [3]:
            raise Failure("our reader did not load step 3")
        return run

    def _train(self, name: str, *arguments: object) -> list[Any]:
        """For each rank, the state before each step and the step's loss. Each job runs once."""
        if name not in self._runs:
            try:
                self._runs[name] = self._run(name, arguments)
            except Failure as failure:
                self._runs[name] = Failure(f"the {name} job failed: {failure}", failure.output)
        if isinstance(run := self._runs[name], Failure):
            raise run
        return run

    def _run(self, name: str, arguments: tuple[object, ...]) -> list[Any]:
        jobs, steps = self._jobs, self._jobs.directory / f"{name}.steps"
        command = [
            *("-m", "tests.gpu.pretrain_rank", jobs.device, steps),
            *(("-m", "megatron_plugin") if "--fast-ckpt" in arguments else ()),
            run_on_cpu.pretrain_script(self._machine["facts"]["megatron-core"]),
            # Without fused kernels on a GPU too, so that it needs neither Apex nor Transformer Engine.
            *shlex.split(run_on_cpu.JOB + run_on_cpu.WITHOUT_GPU),
            f"--distributed-backend={'nccl' if jobs.device == 'cuda' else 'gloo'}",
            *(["--bf16"] if self._machine["has_bf16"] else []),
            *("--use-distributed-optimizer", "--wandb-project=", "--no-one-logger"),
            *(f"--train-iters={_STEPS}", f"--save-interval={_INTERVAL}", *arguments),
        ]
        jobs.run_ranks(name, command)
        return [json.loads(Path(f"{steps}.{rank}").read_text()) for rank in range(RANKS)]

    def _compare(self, saver: list[Any], resumed: list[Any], step: int, reader: str) -> tuple[str, str]:
        worst = 0.0
        for rank, (expected, found) in enumerate(zip(saver, resumed, strict=True)):
            expected = expected[step - _STEPS :]
            if len(found) != len(expected):
                raise Failure(f"rank {rank} trained {len(found)} steps after its resume, not {len(expected)}")
            if found[0]["state"] != expected[0]["state"]:
                raise Failure(f"rank {rank} resumed with other weights or moments than it saved at {step}")
            for ours, theirs in zip(found, expected, strict=True):
                if not math.isclose(ours["loss"], theirs["loss"], rel_tol=_LOSS_TOLERANCE[self._jobs.device]):
                    raise Failure(f"a loss after the resume is {ours['loss']}, not {theirs['loss']}")
                worst = max(worst, abs(ours["loss"] - theirs["loss"]))
        return f"{reader} gave back step {step} to the bit; later losses differ by {worst:.2g} at most.", ""


def _logged(directory: Path, event: str) -> list[dict[str, Any]]:
    log = directory / "fast_ckpt_log.jsonl"
    lines = map(json.loads, log.read_text().splitlines() if log.exists() else [])
    return [line for line in lines if line["event"] == event]


def _check_saves(directory: Path, steps: list[int], *, asynchronous: bool) -> None:
    saves = _logged(directory, "save")
    found = [(save["step"], save["asynchronous"], save["backend"] != "stock") for save in saves]
    if found != [(step, asynchronous, True) for step in steps]:
        raise Failure(f"our writer should have saved steps {steps}", json.dumps(saves, indent=1))


def _benchmark(jobs: Jobs) -> tuple[str, str]:
    options = ["--device", jobs.device, "--parts", "save,async,load", "--repeats", 1]
    options += ["--quick", "--states", "dense"] if jobs.device == "cpu" else []
    command = ["-m", "megatron_plugin.cli", "bench", jobs.directory, *options]
    return f"`fast-ckpt bench {' '.join(map(str, options))}`", jobs.run("benchmark", command, is_last=True)
