"""Times `verify`, `verify --finite`, `diff` and `export` beside a raw read and write, with their peak memory.

    python examples/measure/commands.py DIR

Each command runs in a process of its own, on files that are not in the page cache. Its time leaves out the
imports, and its memory includes them. DIR needs 8 GB.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing

from megatron_plugin import FastSaveStrategy
from megatron_plugin.cli.bench import limits, workloads
from megatron_plugin.stores import files, filesystems

CHILD = """
import contextlib, importlib, json, re, sys, time
from megatron_plugin.cli import main
importlib.import_module(f"megatron_plugin.cli.{sys.argv[1]}")
started, cpu = time.perf_counter(), time.process_time()
with contextlib.redirect_stdout(sys.stderr):
    status = main(sys.argv[1:])
seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
peak = int(re.search(r"VmHWM:\\s+([0-9]+)", open("/proc/self/status").read())[1]) / 1024
print(json.dumps([seconds, cpu, peak]))
sys.exit(status)
"""
RAW = "raw read and write"
COMMANDS = {
    "verify": "verify {a}",
    "verify --finite": "verify --finite {a}",
    "export": "export {a} {out}",
    "export --weights-only": "export {a} {out} --weights-only",
    "export --format safetensors": "export {a} {out} --format safetensors",
    "diff": "diff {a} {b}",
}
BLOCK = 4 << 20
Figures = tuple[float, float, float]  # seconds, CPU seconds, MiB


def save(directory: Path, state: dict[str, torch.Tensor], columns: int = 1) -> None:
    directory.mkdir()
    shard = dist_checkpointing.ShardedTensor.from_rank_offsets
    sharded = {
        f"{key} {n}": shard(key, part, (tensor.dim() - 1, n, columns))
        for key, tensor in state.items()
        for n, part in enumerate(tensor.chunk(columns, -1))
    }
    dist_checkpointing.save(sharded, str(directory), FastSaveStrategy())


def raw_copy(source: Path, out: Path) -> Figures:
    """Reads and writes overlap, with no CRC and no parsing. Then fsync."""
    out.mkdir()
    direct, blocks = filesystems.choose(str(out), "auto").backend == "direct", limits.warm_blocks()
    started, cpu = time.perf_counter(), time.process_time()
    for path in source.glob("*.distcp"):
        fd, size = os.open(path, os.O_RDONLY | os.O_DIRECT * direct), path.stat().st_size
        file = files.NewFile(str(out / path.name), direct=direct, reserve=size)

        def copy(thread: int, fd: int = fd, size: int = size, file: files.NewFile = file) -> None:
            block = blocks[thread][:BLOCK]
            for offset in range(thread * BLOCK, size, len(blocks) * BLOCK):
                file.write(block[: os.preadv(fd, [block], offset)], offset)

        with ThreadPoolExecutor(len(blocks)) as threads:
            list(threads.map(copy, range(len(blocks))))
        file.finish()
        os.close(fd)
    return time.perf_counter() - started, time.process_time() - cpu, 0


def measure(name: str, a: Path, b: Path) -> Figures:
    out = a.with_name("out")
    for directory in (a, b):
        limits.set_cache(str(directory), warm=False)
    try:
        if name == RAW:
            return raw_copy(a, out)
        arguments = [word.format(a=a, b=b, out=out) for word in COMMANDS[name].split()]
        child = subprocess.run([sys.executable, "-c", CHILD, *arguments], capture_output=True, text=True)
        if child.returncode:
            sys.exit(f"{name} failed:\n{child.stderr}")
        return tuple(json.loads(child.stdout))
    finally:
        shutil.rmtree(out, ignore_errors=True)
        os.sync()


def table(title: str, a: Path, b: Path, repeats: int) -> None:
    rows: dict[str, list[Figures]] = {name: [] for name in (RAW, *COMMANDS)}
    for repeat in range(repeats):
        for name in [RAW, "verify", "verify --finite", "export"] if repeat else rows:
            rows[name].append(measure(name, a, b))
    seconds = {name: statistics.median(figures[0] for figures in row) for name, row in rows.items()}
    print(f"\n{title}\n{'':30}{'runs':>6}{'median s':>10}{'CPU s':>8}{'peak MiB':>10}")
    for name, row in rows.items():
        cpu, peak = statistics.median(figures[1] for figures in row), max(figures[2] for figures in row)
        print(f"{name:30}{len(row):6}{seconds[name]:10.2f}{cpu:8.2f}{round(peak) or '':>10}")
    for name, base in (("verify --finite", "verify"), ("export", RAW), ("export --format safetensors", RAW)):
        print(f"{name} / {base}: {seconds[name] / seconds[base]:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", metavar="DIR")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--layers", type=int, default=12, help="of the `dense` state")
    options = parser.parse_args()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for title, workload, columns, repeats in (
        ("dense", workloads.dense(options.layers), 1, options.repeats),
        ("one tensor of 768 MiB, split in 4 on its last axis", {"w": workloads.Spec((12288, 16384))}, 4, 1),
    ):
        with tempfile.TemporaryDirectory(prefix="fast-ckpt-commands-", dir=options.directory) as name:
            state = workloads.build(workload, 0, 1, torch.device("cpu"))
            save(a := Path(name, "a"), state, columns)
            save(b := Path(name, "b"), state)
            del state
            table(title, a, b, repeats)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
