"""What `check_resume=on` costs with the same sharding, beside the CPU floor of a save of `dense`.

    python -m examples.measure.resume_check DIR [--repeats 3] [--layers 12]

The checkpoint is dropped from the page cache before each check, so the kernel counts all its reads.
"""

import argparse
import contextlib
import io
import json
import os
import re
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from megatron_plugin import Run
from megatron_plugin.cli.bench import floors, limits, runner, workloads
from megatron_plugin.cli.bench.contender import State
from megatron_plugin.timing.reporter import reporter
from megatron_plugin.trainers.own_loop import Checkpoint


class Check(NamedTuple):
    seconds: float
    added_bytes: int
    storage_bytes: int
    tensor_bytes: int


def floor_seconds(state: State, directory: Path, repeats: int) -> float:
    """As in `fast-ckpt bench`, the tuning with the best median counts."""
    medians = []
    for contender in floors.saves(state):
        seconds = []
        for _ in range(repeats):
            with tempfile.TemporaryDirectory(dir=directory) as scratch:
                save, started = contender.ready(scratch), time.perf_counter()
                save()
                seconds.append(time.perf_counter() - started)
            os.sync()
        medians.append(statistics.median(seconds))
    return min(medians)


def bytes_from_storage() -> int:
    return int(re.findall(r"(?m)^read_bytes: (\d+)", Path("/proc/self/io").read_text())[0])


def check(state: State, directory: Path) -> Check:
    """`Run` checks as soon as `load` has returned, so all is measured from there."""
    before = []

    def load(checkpoint: Checkpoint) -> None:
        checkpoint.load(state)
        limits.set_cache(str(directory / "step-1/state"), warm=False)
        before[:] = runner.reset_peak_memory(), bytes_from_storage(), time.perf_counter()

    with Run(directory, check_resume="on") as run:
        run.resume(load)
        after = runner.peak_memory(), bytes_from_storage(), time.perf_counter()
    reporter.flush()
    record = json.loads((directory / "fast_ckpt_log.jsonl").read_text().splitlines()[-1])
    if (record.get("tensors"), record.get("resume_mismatches")) != (len(state), 0):
        raise SystemExit(f"the check did not find every tensor as saved: {record}")
    added, read, seconds = (end - start for start, end in zip(before, after, strict=True))
    return Check(seconds, added, read, record["bytes_read"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layers", type=int, default=12, help="of `dense`")
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.simplefilter("ignore")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    workload = workloads.dense(arguments.layers)
    state = workloads.build(workload, 0, 1, torch.device("cpu"))
    os.makedirs(arguments.directory, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=arguments.directory) as scratch,
        contextlib.redirect_stdout(io.StringIO()),
    ):
        floor, directory = floor_seconds(state, Path(scratch), arguments.repeats), Path(scratch, "run")
        with Run(directory) as run, run.step(1) as step:
            step.save(state)
        checks = [check(state, directory) for _ in range(arguments.repeats)]
    seconds = statistics.median(each.seconds for each in checks)
    row = {
        "State": f"{len(state)} shards, {workloads.total_bytes(workload) / 1e9:.2f} GB",
        "CPU floor of a save": f"{floor:.3f} s",
        "Check": f"{seconds:.3f} s",
        "Times the floor": f"{seconds / floor:.2f}",
        "Tensor data read": f"{max(each.tensor_bytes for each in checks)} B",
        "All reads from storage": f"{max(each.storage_bytes for each in checks) / 2**20:.1f} MiB",
        "Added memory": f"{max(each.added_bytes for each in checks) / 2**20:.0f} MiB",
    }
    print(f"| {' | '.join(row)} |\n|{'---|' * len(row)}\n| {' | '.join(row.values())} |")


if __name__ == "__main__":
    main()
