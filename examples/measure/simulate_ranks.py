"""Rank 0's share of planning and committing a save on many ranks, simulated in one process.

    python examples/measure/simulate_ranks.py DIR [--ranks 1024 8192] [--shards 32]

Real: unpickling what the ranks send, the planner, pickling the replies, writing `.metadata`.
Left out: the network, the data files, and Megatron's validation, which stock repeats for every save
and we run for the first.
"""

import argparse
import dataclasses
import multiprocessing
import os
import pickle
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner
from torch.distributed.checkpoint.storage import WriteResult

from megatron_plugin.format.metadata import METADATA, new_tag
from megatron_plugin.format.unpickle import gc_paused
from megatron_plugin.stores.posix import PosixStore
from megatron_plugin.strategies.megatron_metadata import Share, describe_checkpoint, write_item
from megatron_plugin.strategies.megatron_plan import share_of
from megatron_plugin.strategies.shards import Shards
from megatron_plugin.torch_private import storage_info

LENGTH = 1 << 20
Figures = tuple[float, float]  # seconds, and the MiB by which the process has grown at its peak


def join_a_group_of_one() -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)


def share(rank: int, ranks: int, shards: int) -> Share:
    data = torch.empty(512, 512, device="meta")
    held = [
        ShardedTensor.from_rank_offsets(f"layer{n}.weight", data, (0, rank, ranks)) for n in range(shards)
    ]
    return share_of(Shards(held))[2]


def local_plan(rank: int, ranks: int, shards: int) -> dcp.SavePlan:
    mine, properties = share(rank, ranks, shards), dcp.metadata.TensorProperties
    return dataclasses.replace(mine.empty_plan, items=[write_item(row, properties) for row in mine.rows])


def memory_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(*saves: Callable[[], None]) -> list[Figures]:
    figures = []
    for save in saves:
        Path("/proc/self/clear_refs").write_text("5")
        before, started = memory_mib("VmRSS"), time.perf_counter()
        save()
        figures.append((time.perf_counter() - started, memory_mib("VmHWM") - before))
    return figures


def ours(directory: str, ranks: int, shards: int) -> list[Figures]:
    places = [(0, n * LENGTH, LENGTH) for n in range(shards)]
    sent = [pickle.dumps((share(rank, ranks, shards), places)) for rank in range(ranks)]
    kept = []

    def first() -> None:
        with gc_paused():
            kept.append(describe_checkpoint(list(map(pickle.loads, sent)))[1])
        later()

    def later() -> None:
        commit = PosixStore(directory).commit({METADATA: kept[0].content(new_tag())}, (), ())
        commit.stage()
        commit.publish()

    return measure(first, later)


def stock(directory: str, ranks: int, shards: int) -> list[Figures]:
    sent_plans, sent_results = [], []
    for rank in range(ranks):
        local, name = local_plan(rank, ranks, shards), f"__{rank}_0.distcp"
        results = [
            WriteResult(i.index, LENGTH, storage_info(name, n * LENGTH, LENGTH))
            for n, i in enumerate(local.items)
        ]
        sent_plans.append(pickle.dumps(local))
        sent_results.append(pickle.dumps(results))

    def save() -> None:
        planner = MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        writer = dcp.FileSystemWriter(directory)
        plans, metadata = planner.create_global_plan(list(map(pickle.loads, sent_plans)))
        for reply in writer.prepare_global_plan(plans):
            pickle.dumps(reply)
        writer.finish(metadata, list(map(pickle.loads, sent_results)))
        pickle.dumps(metadata)  # `dcp.save` returns it on every rank

    return measure(save, save)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1024, 8192])
    parser.add_argument("--shards", type=int, default=32, help="per rank")
    options = parser.parse_args()
    os.makedirs(options.directory, exist_ok=True)
    for ranks in options.ranks:
        for side in (stock, ours):
            # A process each, so that neither reuses memory that the other has freed.
            with (
                tempfile.TemporaryDirectory(dir=options.directory) as directory,
                ProcessPoolExecutor(1, multiprocessing.get_context("fork"), join_a_group_of_one) as process,
            ):
                first, later = process.submit(side, directory, ranks, options.shards).result()
            print(
                f"simulated, {ranks} ranks, {side.__name__:5}: "
                f"first save {first[0]:.2f} s, +{first[1]:.0f} MiB; "
                f"later saves {later[0]:.2f} s, +{later[1]:.0f} MiB"
            )


if __name__ == "__main__":
    main()
