"""Forks ranks for each job on its input, and answers with what each rank measured. `resume_at_scale` runs it.

It uses only released names, so that an earlier release can be measured too.
"""

import functools
import json
import multiprocessing
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor

from megatron_plugin import FastLoadStrategy, FastReader, save_and_time
from megatron_plugin.cli.bench.workloads import dense

CHUNKS_PER_KEY, LARGE_BYTES = 64, 4 << 20


def proc_number(file: str, name: str) -> int:
    return int(re.findall(rf"{name}:\s+(\d+)", Path(f"/proc/self/{file}").read_text())[0])


def measured(load: Callable[[], object], path: str) -> dict[str, float]:
    """The kernel counts the bytes. What arrives on a socket is not among them."""
    for file in () if "://" in path else Path(path).iterdir():
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")
    read, resident, started = proc_number("io", "rchar"), proc_number("status", "VmRSS"), time.monotonic()
    load()
    return {
        "seconds": time.monotonic() - started,
        "bytes": proc_number("io", "rchar") - read,
        "added_mib": (proc_number("status", "VmHWM") - resident) / 1024,
    }


def dense_state(hidden: int, value: int) -> dict[str, torch.Tensor]:
    return {key: torch.full(spec.shape, value, dtype=spec.dtype) for key, spec in dense(1, hidden).items()}


def load_with(api: str, state: dict[str, torch.Tensor], path: str, replica: int) -> None:
    if api == "dcp.load":
        dcp.load(state, storage_reader=FastReader(path))
    else:
        sharded = {
            key: ShardedTensor.from_rank_offsets(key, t, replica_id=replica) for key, t in state.items()
        }
        dist_checkpointing.load(sharded, path, FastLoadStrategy())


def save_dense(path: str, hidden: int) -> None:
    sharded = {key: ShardedTensor.from_rank_offsets(key, t) for key, t in dense_state(hidden, 1).items()}
    save_and_time(sharded, path, step=1)


def save_many(path: str, keys: int) -> None:
    one = torch.ones(1)
    sharded = {
        (key, n): ShardedTensor.from_rank_offsets(f"t{key}", one, (0, n, CHUNKS_PER_KEY))
        for key in range(keys)
        for n in range(CHUNKS_PER_KEY)
    }
    save_and_time(sharded, path, step=1, validate_access_integrity=False)


def load_replica(path: str, hidden: int, api: str, repeats: int) -> dict[str, float]:
    state = dense_state(hidden, 0)
    load = functools.partial(load_with, api, state, path, dist.get_rank())
    _, *later = [measured(load, path) for _ in range(1 + repeats)]
    assert all(tensor.eq(1).all() for tensor in state.values())
    return {name: statistics.median(run[name] for run in later) for name in later[0]}


def load_one_key(path: str, small: str, api: str) -> dict[str, float]:
    """The load of a small checkpoint comes first, and starts the threads."""
    for directory in (small, path):
        state = {f"t{dist.get_rank()}": torch.zeros(CHUNKS_PER_KEY)}
        figures = measured(functools.partial(load_with, api, state, directory, 0), directory)
        assert all(tensor.eq(1).all() for tensor in state.values())
    return figures


def load_an_eighth(path: str, hidden: int) -> dict[str, float]:
    large = {key: t for key, t in dense_state(hidden, 0).items() if t.nbytes >= LARGE_BYTES}
    parts = {key: tensor.chunk(8)[3].clone() for key, tensor in large.items()}

    def load() -> None:
        sharded = {key: ShardedTensor.from_rank_offsets(key, part, (0, 3, 8)) for key, part in parts.items()}
        dist_checkpointing.load(sharded, path, FastLoadStrategy(), validate_access_integrity=False)

    figures = [measured(load, path) for _ in range(2)][-1]
    assert all(part.eq(1).all() for part in parts.values())
    return figures | {"wanted": sum(part.nbytes for part in parts.values())}


def be_rank(job: dict[str, Any], rank: int, home: str) -> None:
    if job["nodes"]:
        os.unshare(os.CLONE_NEWUTS | os.CLONE_NEWNS)
        socket.sethostname(f"node{rank}")
    if mounts := job["mounts"]:  # Each node sees its own client at the first one's path.
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "--bind", mounts[rank], mounts[0]], check=True)
    os.environ.update(job["variables"], LOCAL_WORLD_SIZE=str(1 if job["nodes"] else job["ranks"]))
    store = dist.FileStore(f"{home}/store", job["ranks"])
    dist.init_process_group("gloo", store=store, rank=rank, world_size=job["ranks"])
    Path(home, str(rank)).write_text(json.dumps(globals()[job["function"]](**job["arguments"])))
    dist.barrier()


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # The plugin prints a line for each save.
    for job in map(json.loads, sys.stdin):
        with tempfile.TemporaryDirectory() as home:
            fork = multiprocessing.get_context("fork")
            ranks = [fork.Process(target=be_rank, args=(job, rank, home)) for rank in range(job["ranks"])]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()
            results = [json.loads(Path(home, str(rank)).read_text()) for rank in range(job["ranks"])]
        print(json.dumps(results), file=answers, flush=True)


if __name__ == "__main__":
    main()
