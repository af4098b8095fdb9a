"""Times the contenders in turns, on every rank."""

import contextlib
import ctypes
import gc
import io
import os
import re
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from ...errors import FastCkptError, describe
from ...stores.base import Storage
from ...stores.filesystems import storage_of
from ...util.paths import is_url
from ..scratch import empty_prefix
from . import floors, limits
from .contender import Contender, Figures, State, state_bytes, turn_directory

_WRITING = ("save", "async", "file")


def compete(
    entries: list[tuple[Contender, int]],
    state: State,
    scratch: str,
    advance: Callable[[str, float], None],
) -> list[dict[str, Any]]:
    """One row for each contender, which comes with its number of repeats.

    `advance` gets what runs next, and the share of the work that it is.
    """
    contenders, repeats = [entry[0] for entry in entries], [entry[1] for entry in entries]
    runs: dict[int, list[Figures]] = {index: [] for index in range(len(contenders))}
    failures: dict[int, str] = {}
    directory = turn_directory(scratch)
    is_in_memory = not is_url(scratch) and storage_of(scratch) is Storage.MEMORY
    for turn in range(1 + max(repeats, default=0)):
        # Each turn starts elsewhere, so that no contender always follows the same one.
        for index in sorted(runs, key=lambda index: (index - turn) % len(runs)):
            if turn > repeats[index]:
                continue
            contender = contenders[index]
            advance(f"{contender.group}: {contender.name}", 1 / (len(runs) + sum(repeats)))
            if index in failures:
                continue
            clear(directory)
            if not turn and contender.group in _WRITING and is_in_memory:
                _use_once(directory, state)
            try:
                runs[index].append(_time(contender, directory))
            except (Exception, CheckpointException) as error:
                if contender.name.startswith(("ours", floors.NAME)) or dist.get_world_size() > 1:
                    raise
                failures[index] = describe(error).splitlines()[0]
                continue
            if contender.result and turn == repeats[index]:
                _check(contender, contender.result(directory), state)
    clear(directory)
    for contender in contenders:
        if contender.close:
            contender.close()
    return [_row(contender, runs[index], failures.get(index)) for index, contender in enumerate(contenders)]


def clear(directory: str) -> None:
    """So that nobody pays for an earlier contender's files."""
    dist.barrier()
    if dist.get_rank() == 0 and is_url(directory):
        empty_prefix(directory)
    elif dist.get_rank() == 0:
        shutil.rmtree(directory, ignore_errors=True)
        os.mkdir(directory)
        fd = os.open(directory, os.O_RDONLY)
        ctypes.CDLL(None).syncfs(fd)
        os.close(fd)
    dist.barrier()


def _use_once(directory: str, state: State) -> None:
    """A virtual machine's host takes idle memory back, and whoever came first would pay to get it again."""
    limits.raw_write(directory, state_bytes(state))()
    clear(directory)


def _time(contender: Contender, directory: str) -> Figures:
    with contextlib.redirect_stdout(io.StringIO()):  # our console line, and the peers' chatter
        action = contender.ready(directory)
        gc.collect()
        memory_before = reset_peak_memory()
        dist.barrier()
        started = time.perf_counter()
        outcome = action()
        figures = {"seconds": time.perf_counter() - started}
        if callable(outcome):
            extra = outcome()
            figures |= {
                "durable_s": time.perf_counter() - started,
                **(extra if isinstance(extra, dict) else {}),
            }
    if memory_before:
        figures["added_memory"] = max(0, peak_memory() - memory_before)
    worst = torch.tensor(list(figures.values()), dtype=torch.float64)
    dist.all_reduce(worst, dist.ReduceOp.MAX)
    return dict(zip(figures, worst.tolist(), strict=True))


def _memory(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(match[1]) * 1024 if match else 0


def peak_memory() -> int:
    return _memory("VmHWM")


def reset_peak_memory() -> int:
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return 0
    return _memory("VmRSS")


def _check(contender: Contender, found: State, state: State) -> None:
    wrong = [key for key, tensor in state.items() if not torch.equal(found[key], tensor)]
    if wrong:
        raise FastCkptError(
            f"{contender.group}: {contender.name} gave wrong values for {', '.join(wrong[:3])}"
        )


def _row(contender: Contender, runs: list[Figures], failure: str | None) -> dict[str, Any]:
    row: dict[str, Any] = {"group": contender.group, "name": contender.name}
    if failure:
        return row | {"failed": failure}
    later = {key: statistics.median(run[key] for run in runs[1:]) for key in runs[0]}
    for key in {"added_memory", "longest_gap_s"} & set(later):  # bounds, so the worst counts
        later[key] = max(run[key] for run in (runs if key == "added_memory" else runs[1:]))
    samples = [run["seconds"] for run in runs[1:]]
    return row | {
        "first": runs[0],
        "later": later,
        "later_samples_s": samples,
        "checked": bool(contender.result),
    }
