"""A Python loop beside background saves, with retention on and the metadata of a large job.

    python -m examples.measure.beside_a_save DIR [--chunks 300000] [--ranks 2]

The loop runs from the return of the call until the save is committed, the tracker written and the old
checkpoint deleted, in the flag's order. It polls every 50 ms, and those polls count as waits.
The first rank holds `--size` in 500 shards. The other chunks are tiny, and held by the last rank: with
two ranks that one stands for the rest of a cluster, and with one the loop's own process writes them all.
A cluster's ranks would not share the loop's CPUs, so the first rank's writing waits for the other's.
"""

import argparse
import contextlib
import gc
import io
import multiprocessing
import os
import tempfile
import threading
import time
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing import ShardedTensor

from megatron_plugin import FastCkptConfig, FastSaveStrategy, async_save_and_time
from megatron_plugin.cli.bench import busy_loop, workloads
from megatron_plugin.config import values
from megatron_plugin.engine.write_job import WriteJob
from megatron_plugin.format.metadata import MetadataImage
from megatron_plugin.format.trackers import TEXT_TRACKER, Position
from megatron_plugin.run.directory import RunDirectory, RunOptions
from megatron_plugin.runs.namings import MegatronNaming
from megatron_plugin.util.threads import in_thread

OWN_SHARDS, CHUNKS_PER_TENSOR = 500, 1000


class Finishing:
    """What the flag does on the first rank, from the poll that finds the save written."""

    def __init__(self, pending: Any, run: RunDirectory, step: int) -> None:
        self._pending, self._run, self._step = pending, run, step
        self._retention: Future[None] | None = None

    def poll(self) -> bool:
        if not self._retention and (record := self._pending.poll()):
            directory = self._run.catalog.run
            directory.child(Position(self._step).name).sync()
            self._run.record(record.path)
            directory.write(TEXT_TRACKER, str(self._step).encode())
            self._run.after_commit(record.path)
            self._retention = in_thread(self._run._retention.wait)
        return bool(self._retention and self._retention.done())


def sharded(own: dict[str, torch.Tensor], tiny: tuple[torch.Tensor, ...]) -> dict[str, Any]:
    state = {key: ShardedTensor.from_rank_offsets(key, tensor) for key, tensor in own.items()}
    for number, chunk in enumerate(tiny):
        tensor, position = divmod(number, CHUNKS_PER_TENSOR)
        count = min(CHUNKS_PER_TENSOR, len(tiny) - tensor * CHUNKS_PER_TENSOR)
        state[f"chunk{number}"] = ShardedTensor.from_rank_offsets(
            f"other{tensor}", chunk, (0, position, count)
        )
    return state


def hold_until(event: Any, owner: type, name: str) -> None:
    method = getattr(owner, name)
    setattr(owner, name, lambda *arguments: event.wait() and method(*arguments))


def run_rank(options: argparse.Namespace, scratch: str, rank: int, others_done: Any) -> None:
    if options.ranks > 1 and rank == 0:
        hold_until(others_done, WriteJob, "_write")
        hold_until(others_done, MetadataImage, "content")
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": "1"}  # each stands for a node
    store = dist.FileStore(os.path.join(scratch, "rendezvous"), options.ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=options.ranks)
    config, directory = FastCkptConfig(keep=options.keep, log_file=os.devnull), os.path.join(scratch, "run")
    strategy, run = FastSaveStrategy(config), RunDirectory(RunOptions(directory, MegatronNaming()), config)
    workload = workloads.uniform(options.size, OWN_SHARDS) if rank == 0 else {}
    own = workloads.build(workload, 0, 1, torch.device("cpu"))
    tiny = torch.randn(options.chunks - OWN_SHARDS, 4).unbind() if rank == options.ranks - 1 else ()
    rates, waits = [], []
    for step in range(1, options.saves + 1):
        state = sharded(own, tiny)
        gc.collect()
        others_done.clear()
        dist.barrier()
        idle_rate = busy_loop.idle_rate(0.5) if rank == 0 else 0
        with contextlib.redirect_stdout(io.StringIO()):
            started, path = time.perf_counter(), os.path.join(directory, Position(step).name)
            pending = async_save_and_time(state, path, step=step, strategy=strategy)
            del state
            call_s = time.perf_counter() - started
            if rank:
                written = threading.Event()
                strategy._checkpointer.in_flight[-1].when_written(written.set)
                written.wait()
                others_done.set()
                while not pending.poll():
                    pass
                continue
            if options.ranks > 1:
                others_done.wait()
            loop = busy_loop.spin_until(Finishing(pending, run, step).poll, idle_rate)
        total_s = loop["spun_s"] + loop["polled_s"]
        rates.append((1 - loop["loop_rate_lost"]) * loop["spun_s"] / total_s)
        waits.append(max(loop["longest_gap_s"], loop["longest_poll_s"]))
        print(
            f"save {step}: the call {call_s:.2f} s, then {total_s:.2f} s at {rates[-1]:.0%} of the rate "
            f"({1 - loop['loop_rate_lost']:.0%} between polls); "
            f"longest gap {loop['longest_gap_s'] * 1000:.0f} ms, "
            f"longest poll or commit {loop['longest_poll_s'] * 1000:.0f} ms",
            flush=True,
        )
    if rank == 0:
        if len(left := MegatronNaming().names(run.catalog.run)) != options.keep:
            raise SystemExit(f"retention left {left}")
        print(f"the worst save: {min(rates):.0%} of the rate, a wait of {max(waits) * 1000:.0f} ms")
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory")
    parser.add_argument("--chunks", type=int, default=300_000, help="in the metadata")
    parser.add_argument("--size", type=values.size, default=1 << 30)
    parser.add_argument("--ranks", type=int, choices=(1, 2), default=2)
    parser.add_argument("--keep", type=values.count, default=2)
    parser.add_argument("--saves", type=int, default=4)
    options = parser.parse_args()
    if options.chunks < OWN_SHARDS or options.saves <= options.keep:
        parser.error(f"it needs {OWN_SHARDS} chunks or more, and more saves than are kept")
    os.makedirs(options.directory, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.directory) as scratch:
        context = multiprocessing.get_context("fork")
        others_done = context.Event()
        for rank in range(1, options.ranks):
            context.Process(target=run_rank, args=(options, scratch, rank, others_done), daemon=True).start()
        run_rank(options, scratch, 0, others_done)


if __name__ == "__main__":
    main()
