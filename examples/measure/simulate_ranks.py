"""Rank 0's share of planning and committing a save on many ranks, simulated in one process.

    python examples/measure/simulate_ranks.py DIR [--ranks 500 5000] [--shards 32] [--sides ours]

Real: unpickling what the ranks send, the planner, writing `.metadata`.
Left out: the network, the data files, and Megatron's validation, which all sides
run for the first save. Stock has its plan cache, as with `--ckpt-assume-constant-structure`.
"""

import argparse
import dataclasses
import importlib.util
import itertools
import math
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

from megatron_plugin.format.metadata import METADATA, new_storage_meta, new_tag
from megatron_plugin.format.unpickle import gc_paused
from megatron_plugin.mcore.metadata import Share, describe_checkpoint, write_item
from megatron_plugin.mcore.plan import share_of
from megatron_plugin.mcore.shards import Shards
from megatron_plugin.stores.posix import PosixStore
from megatron_plugin.util.torch_private import storage_info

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
        commit = PosixStore(directory).commit(
            {METADATA: kept[0].content(new_storage_meta(directory), new_tag())}, (), ()
        )
        commit.stage()
        commit.publish()

    return measure(first, later)


def sent_by_stock(ranks: int, shards: int) -> tuple[list[bytes], list[list[WriteResult]]]:
    plans, results = [], []
    for rank in range(ranks):
        local, name = local_plan(rank, ranks, shards), f"__{rank}_0.distcp"
        plans.append(pickle.dumps(local))
        places = (storage_info(name, n * LENGTH, LENGTH) for n in range(shards))
        results.append([WriteResult(i.index, LENGTH, at) for i, at in zip(local.items, places, strict=True)])
    return plans, results


def stock_metadata(sent_plans: list[bytes]) -> dcp.Metadata:
    """Megatron's ranks finish their own plans, so there are no replies."""
    planner = MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    return planner.create_global_plan(list(map(pickle.loads, sent_plans)))[1]


def stock(directory: str, ranks: int, shards: int) -> list[Figures]:
    """With its plan cache: a later save only gathers the results, and pickles the metadata."""
    sent_plans, results = sent_by_stock(ranks, shards)
    sent_results, kept = list(map(pickle.dumps, results)), []
    del results

    def first() -> None:
        kept.append(stock_metadata(sent_plans))
        later()

    def later() -> None:
        dcp.FileSystemWriter(directory).finish(kept[0], list(map(pickle.loads, sent_results)))

    return measure(first, later)


def nvrx(directory: str, ranks: int, shards: int) -> list[Figures]:
    """Stock's async save with the plan cache of NVRx 0.7, which gathers the results as tables."""
    import numpy
    from nvidia_resiliency_ext.checkpointing.async_ckpt import state_dict_saver as saver
    from nvidia_resiliency_ext.checkpointing.async_ckpt.filesystem_async import FileSystemWriterAsync

    sent_plans, results = sent_by_stock(ranks, shards)
    writer, kept = FileSystemWriterAsync(directory), []
    sent = [saver._encode_write_results(one_rank, writer) for one_rank in results]
    del results
    width = -(-max(map(len, sent)) // 8) * 8
    rows = numpy.stack([numpy.frombuffer(row.ljust(width, b"\0"), numpy.uint8) for row in sent])

    def first() -> None:
        kept.append(saver.MetadataTemplate.from_metadata(stock_metadata(sent_plans)))
        later()

    def later() -> None:
        saver._write_metadata(writer, kept[0], rows, *saver._decode_payloads(rows))

    return measure(first, later)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory")
    parser.add_argument("--ranks", type=int, nargs="+", default=[500, 5000])
    parser.add_argument("--shards", type=int, default=32, help="per rank")
    sides = {side.__name__: side for side in (stock, nvrx, ours)}
    parser.add_argument("--sides", nargs="+", choices=sides, default=list(sides))
    options = parser.parse_args()
    os.makedirs(options.directory, exist_ok=True)
    for name in options.sides:
        if name == "nvrx" and not importlib.util.find_spec("nvidia_resiliency_ext"):
            print("nvrx is absent: nvidia-resiliency-ext is not installed")
            continue
        runs = []
        for ranks in options.ranks:
            # A process each, so that neither reuses memory that the other has freed.
            with (
                tempfile.TemporaryDirectory(dir=options.directory) as directory,
                ProcessPoolExecutor(1, multiprocessing.get_context("fork"), join_a_group_of_one) as process,
            ):
                first, later = process.submit(sides[name], directory, ranks, options.shards).result()
            runs.append((ranks, first[0], first[1], later[0]))
            print(
                f"simulated, {ranks} ranks, {name:5}: "
                f"first save {first[0]:.2f} s, +{first[1]:.0f} MiB; "
                f"later saves {later[0]:.3f} s, +{later[1]:.0f} MiB",
                flush=True,
            )
        for few, many in itertools.pairwise(runs):
            growth = [more / less if less else math.nan for less, more in zip(few, many, strict=True)]
            print(
                "  {:.1f}x the ranks: first save {:.1f}x, its memory {:.1f}x, later {:.1f}x".format(*growth)
            )


if __name__ == "__main__":
    main()
