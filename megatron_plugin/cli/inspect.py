"""`fast-ckpt inspect`: what a checkpoint holds, from its structure alone."""

import argparse
import collections
import contextlib
import math
import re
import statistics
from typing import Any

import torch

from ..errors import describe
from ..format.index import Index
from ..integrity.formats.torch_file import tensors_in
from ..timing.record import format_bytes
from . import survey
from .terminal import say, show_json, show_table

_TENSORS_SHOWN, _RANKS_SHOWN = 20, 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    survey.add_arguments(parser)
    parser.add_argument("--all", action="store_true", help="list every tensor and rank, not just the largest")


def run(arguments: argparse.Namespace) -> int:
    result = survey.survey(arguments.paths)
    document = result.as_json(_contents)
    if arguments.json:
        show_json(document)
        return result.exit_status
    rows = [
        (
            verdict.label,
            verdict.status,
            format_bytes(found["bytes"]) if found["files"] else "",
            found["files"] or "",
            len(found["tensors"]) or "",
            len(found["rank_bytes"]) or "",
            f"{found['rank_imbalance']:.2f}x" if found["rank_imbalance"] else "",
        )
        for verdict, found in zip(result.verdicts, document["checkpoints"], strict=True)
    ]
    header = ("checkpoint", "structure", "size", "files", "tensors", "ranks", "largest rank / median")
    show_table(header, rows, text_columns=2)
    if result.is_of_one:
        _show_details(document["checkpoints"][0], everything=arguments.all)
    say()
    result.show_checkpoint_findings()
    result.show_run_findings()
    say("Values were not read: `fast-ckpt verify` checks those.", "dim")
    return result.exit_status


def _contents(verdict: survey.Verdict) -> dict[str, Any]:
    tensors: list[dict[str, Any]] = []
    file_sizes: dict[str, int] = {}
    if index := verdict.checkup.index:
        tensors = [_tensor(key, t.dtype, t.shape, len(t.chunks)) for key, t in index.tensors.items()]
        file_sizes = index.file_ends
    elif verdict.checkup.found.kind.is_checkable and not verdict.checkup.problems:
        found = verdict.checkup.found
        for name in found.kind.tensor_files(found):
            prefix = "" if name == verdict.place.name else f"{name}:"
            try:
                with contextlib.closing(found.data.open(name)) as file:
                    file_sizes[name] = file.size
                    listed = tensors_in(file, name).items()
                tensors += [_tensor(prefix + key, t.dtype, t.shape, 1) for key, t in listed]
            except Exception as error:
                verdict.notes.append(f"the tensors of {name} can't be listed: {describe(error)[:200]}")
    ranks = _rank_bytes(index) if index else {}
    median = statistics.median(ranks.values()) if ranks else 0
    return {
        "bytes": sum(file_sizes.values()),
        "files": len(file_sizes),
        "objects": len(index.objects) if index else None,
        "tensors": sorted(tensors, key=lambda tensor: (-tensor["bytes"], tensor["key"])),
        "rank_bytes": ranks,
        "rank_imbalance": max(ranks.values()) / median if median else None,
    }


def _tensor(key: str, dtype: torch.dtype, shape: tuple[int, ...], shards: int) -> dict[str, Any]:
    name, nbytes = str(dtype).removeprefix("torch."), math.prod(shape) * dtype.itemsize
    return {"key": key, "dtype": name, "shape": list(shape), "shards": shards, "bytes": nbytes}


def _rank_bytes(index: Index) -> dict[int, int]:
    """Stock's file names and ours both begin with the rank that wrote them."""
    sizes = collections.Counter[int]()
    for name, end in index.file_ends.items():
        if match := re.match(r"__([0-9]{1,9})_", name):
            sizes[int(match[1])] += end
    return dict(sorted(sizes.items()))


def _show_details(found: dict[str, Any], *, everything: bool) -> None:
    by_dtype = collections.Counter[str]()
    for tensor in found["tensors"]:
        by_dtype[tensor["dtype"]] += tensor["bytes"]
    tensors = [
        (t["key"], t["dtype"], t["shape"], t["shards"], format_bytes(t["bytes"])) for t in found["tensors"]
    ]
    ranks = [(rank, format_bytes(n)) for rank, n in collections.Counter(found["rank_bytes"]).most_common()]
    dtypes = [(dtype, format_bytes(n)) for dtype, n in by_dtype.most_common()]
    tables: list[tuple[tuple[str, ...], list[Any], int]] = [
        (("dtype", "size"), dtypes, len(dtypes)),
        (("tensor", "dtype", "shape", "shards", "size"), tensors, _TENSORS_SHOWN),
        (("rank", "wrote"), ranks, _RANKS_SHOWN),
    ]
    for header, rows, limit in tables:
        shown = rows if everything else rows[:limit]
        if shown:
            say()
            show_table(header, shown)
        if len(shown) < len(rows):
            say(f"and {len(rows) - len(shown)} smaller ones; --all lists them", "dim")
