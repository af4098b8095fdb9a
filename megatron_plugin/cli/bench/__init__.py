"""`fast-ckpt bench`: ours beside stock, the peers and the machine's limits, in turns within one run."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

from ...config import FastCkptConfig, values
from ...errors import FastCkptError
from ...stores.free_space import free_bytes
from ...timing.record import format_bytes
from ...util.paths import is_url
from ..options import typed
from ..scratch import scratch_in, served_bucket

_STATES, _PARTS = ("dense", "moe"), ("save", "async", "local", "load", "file", "file-load")
_COLD_LOAD = "cold-load"  # half of `load`
_BUCKET_PARTS = ("save", "async", "load", _COLD_LOAD)
OWN_CONTENDERS = ("ours", "limits", "busy-loop", "unprepared")
_CONTENDERS = (
    *OWN_CONTENDERS,
    *("switch", "stock", "stock-threads", "torch.save", "dcp-async", "nvrx", "fastpersist"),
    *("torch-checkpointing", "lightning", "safetensors", "s3torchconnector"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, size = typed(values.count), typed(values.size)
    parser.add_argument(
        "directory", metavar="DIR", help="a directory or a bucket's URL; nothing is left in it"
    )
    parser.add_argument(
        "--quick", action="store_true", help="small states: shows that it works, not how fast"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--ranks", type=count, default=1, help="processes that share each state (default 1)")
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cpu", type=str.lower, help="where tensors live"
    )
    parser.add_argument("--size", type=size, help="also run a state of this size, such as 10GB")
    parser.add_argument("--shards", type=count, help="how many shards the --size state has")
    parser.add_argument(
        "--states", type=_some_of((*_STATES, "none")), default=_STATES, help="dense,moe or none"
    )
    parts = (*_PARTS, _COLD_LOAD)
    parser.add_argument("--parts", type=_some_of(parts), help=f"any of {', '.join(parts)}")
    parser.add_argument(
        "--contenders",
        type=_some_of(_CONTENDERS),
        default=_CONTENDERS,
        help=f"any of {', '.join(_CONTENDERS)}",
    )
    parser.add_argument("--repeats", type=count, help="runs after the first (default 3, or 1 with --quick)")
    parser.add_argument("--peer-repeats", type=count, help="the same for stock, the peers and the switch")
    parser.add_argument("--without-peers", action="store_true", help="only ours and the machine's limits")
    parser.add_argument(
        "--read-back",
        choices=("stock", "ours"),
        default="stock",
        type=str.lower,
        help="whose loader checks our sharded saves; ours takes less time",
    )


def run(arguments: argparse.Namespace) -> int:
    from .rank import run_rank

    arguments.repeats = arguments.repeats or (1 if arguments.quick else 3)
    arguments.peer_repeats = arguments.peer_repeats or arguments.repeats
    if arguments.without_peers:
        arguments.contenders = [kind for kind in arguments.contenders if kind in OWN_CONTENDERS]
    arguments.parts = arguments.parts or (_BUCKET_PARTS if is_url(arguments.directory) else _PARTS)
    if "load" in arguments.parts:
        arguments.parts = [part for part in arguments.parts if part != _COLD_LOAD]
    _check(arguments)
    with (
        scratch_in(arguments.directory, "fast-ckpt-bench-") as scratch,
        tempfile.TemporaryDirectory() as arguments.rendezvous,
    ):
        run_rank(arguments, scratch, 0) if arguments.ranks == 1 else _run_ranks(arguments, scratch)
    return 0


def _check(arguments: argparse.Namespace) -> None:
    import torch

    from . import workloads
    from .rank import chosen_workloads

    if FastCkptConfig().backend == "stock":
        raise FastCkptError("backend=stock would compare stock with itself; unset FAST_CKPT_BACKEND")
    if arguments.device == "cuda" and (found := torch.cuda.device_count()) < arguments.ranks:
        raise FastCkptError(f"--device cuda needs one GPU per rank: {arguments.ranks} wanted, {found} found")
    if arguments.shards and not arguments.size:
        raise FastCkptError("--shards describes the --size state, so it needs --size")
    if not (chosen := chosen_workloads(arguments).values()):
        raise FastCkptError("there is no state to run: give --size, or --states dense,moe")
    if min(map(len, chosen)) < arguments.ranks:
        raise FastCkptError(f"a state has fewer shards than the {arguments.ranks} ranks; raise --shards")
    if is_url(arguments.directory):
        if others := [part for part in arguments.parts if part not in _BUCKET_PARTS]:
            raise FastCkptError(f"--parts {others[0]} needs a directory, not a bucket")
        served_bucket(arguments.directory).check_writable()
        return
    os.makedirs(arguments.directory, exist_ok=True)
    # A checkpoint and its copy on a peer, or those that are loaded and the CPU floor's file.
    copies = 3 if "file-load" in arguments.parts else 2
    needed, free = copies * max(map(workloads.total_bytes, chosen)), free_bytes(arguments.directory)
    if free is not None and needed > free:
        raise FastCkptError(
            f"{arguments.directory} has {format_bytes(free)} free; this needs {format_bytes(needed)}"
        )


def _run_ranks(arguments: argparse.Namespace, scratch: str) -> None:
    command = [sys.executable, "-m", f"{__name__}.rank", json.dumps(vars(arguments)), scratch]
    threads = max(1, len(os.sched_getaffinity(0)) // arguments.ranks)
    environment = {"OMP_NUM_THREADS": str(threads), **os.environ, "LOCAL_WORLD_SIZE": str(arguments.ranks)}
    processes = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(arguments.ranks)]
    try:
        while (statuses := [process.poll() for process in processes]) != [0] * len(processes):
            if failed := [rank for rank, status in enumerate(statuses) if status]:
                raise FastCkptError(f"rank {failed[0]} of the benchmark failed; its error is above")
            time.sleep(0.2)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def _some_of(names: Sequence[str]) -> Callable[[str], Any]:
    def parse(text: str) -> list[str]:
        chosen = list(dict.fromkeys(map(values.word, text.split(","))))
        if not set(chosen) <= set(names):
            raise ValueError(f"some of {','.join(names)}")
        return chosen

    return typed(parse)
