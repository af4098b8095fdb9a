"""How a sync save's time and added peak memory grow with the number of shards, and a load's time.

    python -m examples.measure.growth DIR [--shards 10000 100000] [--shard-size 10KiB]

Each count gets a new process. Memory is the peak during all saves, over that before the first.
"""

import argparse
import contextlib
import gc
import io
import itertools
import math
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch

from megatron_plugin import FastCkptConfig
from megatron_plugin.cli.bench import apis, contender, runner, workloads
from megatron_plugin.config import values

LATER_SAVES = 3


def measure(directory: str, shards: int, shard_size: int) -> dict[str, float]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    state = workloads.build(workloads.uniform(shards * shard_size, shards), 0, 1, torch.device("cpu"))
    api, path = apis.Megatron(FastCkptConfig()), os.path.join(directory, "checkpoint")
    ready, seconds, before, peak = api.saver(state), [], 0, 0
    for _ in range(1 + LATER_SAVES):
        shutil.rmtree(path, ignore_errors=True)
        os.sync()
        save = ready(path)  # makes the sharded state, which is the caller's memory and time
        gc.collect()
        now, started = runner.reset_peak_memory(), time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            save()
        seconds.append(time.perf_counter() - started)
        before, peak = before or now, max(peak, runner.peak_memory())
        del save
    load, started = api.loaders()["ours"](loaded := contender.blank(state), path), time.perf_counter()
    load()
    load_s = time.perf_counter() - started
    if not all(torch.equal(loaded[key], state[key]) for key in state):
        raise SystemExit("the checkpoint came back with other values")
    return {
        "shards": shards,
        "first save s": seconds[0],
        "later saves s": statistics.median(seconds[1:]),
        "added MiB": (peak - before) / 2**20,
        "load s": load_s,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory")
    parser.add_argument("--shards", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--shard-size", type=values.size, default=10 << 10)
    options = parser.parse_args()
    os.makedirs(options.directory, exist_ok=True)
    runs = []
    for shards in options.shards:
        with (
            tempfile.TemporaryDirectory(dir=options.directory) as directory,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
        ):
            runs.append(process.submit(measure, directory, shards, options.shard_size).result())
        print(", ".join(f"{name} {round(value, 3)}" for name, value in runs[-1].items()), flush=True)
    for few, many in itertools.pairwise(runs):
        print(", ".join(f"{name} x{many[name] / (few[name] or math.nan):.1f}" for name in few))


if __name__ == "__main__":
    main()
