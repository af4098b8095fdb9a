"""One rank of the benchmark. Rank 0 shows the progress and prints the result."""

import argparse
import contextlib
import json
import os
import platform
import sys
import warnings
from typing import Any

import torch
import torch.distributed as dist
from rich.console import Console
from rich.progress import Progress

from ...config import FastCkptConfig
from ...engine import budget
from ...stores.filesystems import filesystem_of
from ...util.paths import is_url
from . import OWN_CONTENDERS, apis, bucket, lineup, runner, summary, workloads
from .contender import Absent, input_directory


def chosen_workloads(options: argparse.Namespace) -> dict[str, workloads.Workload]:
    standard = {
        "dense": workloads.dense(2, 256) if options.quick else workloads.dense(),
        "moe": workloads.moe(2) if options.quick else workloads.moe(),
    }
    chosen = {name: standard[name] for name in options.states if name in standard}
    return chosen | ({"custom": workloads.uniform(options.size, options.shards)} if options.size else {})


def run_rank(options: argparse.Namespace, scratch: str, rank: int) -> None:
    warnings.simplefilter("ignore")  # the frameworks' warnings would drown the result
    device = torch.device("cuda", rank) if options.device == "cuda" else torch.device("cpu")
    if options.device == "cuda":
        torch.cuda.set_device(device)
    backend = "cpu:gloo,cuda:nccl" if options.device == "cuda" else "gloo"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    store = dist.FileStore(os.path.join(options.rendezvous, "store"), options.ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=options.ranks)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            report = _measure(options, scratch, device)
    finally:
        dist.destroy_process_group()
    if rank == 0:
        print(json.dumps(report, indent=2)) if options.json else summary.show(report)


def _measure(options: argparse.Namespace, scratch: str, device: torch.device) -> dict[str, Any]:
    api = apis.best_available(FastCkptConfig(), stock_reads_back=options.read_back == "stock")
    chosen, states = chosen_workloads(options), {}
    parts = bucket.PARTS if (in_bucket := is_url(scratch)) else lineup.PARTS
    staging_limit = budget.staging_limit(api.config)
    with Progress(
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=dist.get_rank() > 0,
    ) as progress:
        task = progress.add_task("", total=len(chosen) * len(options.parts))
        for name, workload in chosen.items():
            state, rows, absent = workloads.build(workload, dist.get_rank(), options.ranks, device), [], []

            def advance(what: str, share: float, name: str = name) -> None:
                progress.update(task, description=f"{name}, {what}".ljust(44), advance=share)

            for part in options.parts:
                runner.clear(input_directory(scratch))
                entries = [
                    (entry, options.repeats if kind in OWN_CONTENDERS else options.peer_repeats)
                    for kind, make in parts[part](state, api, scratch).items()
                    if kind in options.contenders
                    for entry in make()
                ]
                absent += [entry._asdict() for entry, _ in entries if isinstance(entry, Absent)]
                present = [(entry, repeats) for entry, repeats in entries if not isinstance(entry, Absent)]
                rows += runner.compete(present, state, scratch, advance)
                del entries, present
            size = {"shards": len(workload), "bytes": workloads.total_bytes(workload)}
            states[name] = size | {
                "rows": rows,
                "absent": absent,
                "ratios": summary.ratios(rows, staging_limit),
            }
            del state
    place = torch.cuda.get_device_name(device) if options.device == "cuda" else "CPU"
    storage = f"{scratch.partition(':')[0]} bucket" if in_bucket else filesystem_of(scratch)
    machine = (
        f"{storage}, {len(os.sched_getaffinity(0))} CPUs ({platform.machine()}), "
        f"{options.ranks} rank(s), tensors on {place}, torch {torch.__version__}"
    )
    return {
        "ours": api.ours,
        "stock": api.stock + ", through Multi-Storage Client" * in_bucket,
        "staging_limit": staging_limit,
        "machine": machine,
        "repeats": options.repeats,
        "peer_repeats": options.peer_repeats,
        "read_back": options.read_back,
        "states": states,
    }


if __name__ == "__main__":
    run_rank(argparse.Namespace(**json.loads(sys.argv[1])), sys.argv[2], int(sys.argv[3]))
