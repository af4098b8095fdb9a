"""Who is compared with whom."""

import contextlib
import functools
import io
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...engine.resources import IoResources
from ...engine.torch_file import save_file
from . import limits, local, peers, switched
from .apis import Action, Megatron, PlainDcp
from .contender import Contender, Figures, State, blank, rank_file, state_bytes

_STOCK_THREADS = (2, 4, 8)
_STEP_S = 0.05  # between two polls of the busy loop


def save(state: State, api: PlainDcp, scratch: str) -> Iterator[Contender]:
    yield Contender("save", "ours", api.saver(state), functools.partial(api.stock_reads, state))
    yield Contender("save", "stock", api.stock_saver(state, None))
    for threads in _STOCK_THREADS:
        yield Contender("save", f"stock, {threads} threads", api.stock_saver(state, threads))
    yield from switched.saves(state, api, functools.partial(api.stock_reads, state))
    yield peers.torch_save(state)
    yield from peers.fast_persist(state)
    yield Contender("save", "device limit", lambda directory: limits.raw_write(directory, state_bytes(state)))


def async_save(state: State, api: PlainDcp, scratch: str) -> Iterator[Contender]:
    if isinstance(api, Megatron):
        strategy = api.strategy()
        strategy.prepare(api.sharded(state))

        def idle(directory: str) -> Action:
            start = api.async_save(state, directory, strategy)
            return lambda: start().wait

        def busy(directory: str) -> Action:
            start, idle_rate = (
                api.async_save(state, directory, strategy),
                _spin(4 * _STEP_S)[0] / (4 * _STEP_S),
            )
            return lambda: functools.partial(_spin_until_saved, start(), idle_rate)

        copy = limits.one_copy(state)
        yield Contender("async", "ours", idle, functools.partial(api.stock_reads, state), strategy.close)
        yield Contender("async", "ours, beside a busy loop", busy)
        yield switched.async_save(state)
        yield from peers.dcp_async(state)
        yield from peers.nvrx(state, api)
        yield Contender("async", "one copy", lambda _: copy)


def load(state: State, api: PlainDcp, scratch: str) -> Iterator[Contender]:
    checkpoint, targets = os.path.join(scratch, "to-load"), blank(state)
    with contextlib.redirect_stdout(io.StringIO()):  # our console line
        api.saver(state)(checkpoint)()

    def ready(loader: Callable[[State, str], Action], warm: bool, _: str) -> Action:
        torch._foreach_zero_(list(targets.values()))
        limits.set_cache(checkpoint, warm=warm)
        return loader(targets, checkpoint)

    for group, warm in (("cold load", False), ("warm load", True)):
        for name, loader in api.loaders().items():
            yield Contender(group, name, functools.partial(ready, loader, warm), lambda _: targets)
    yield Contender(
        "cold load", "device limit", functools.partial(ready, lambda _, path: limits.raw_read(path), False)
    )


def single_file(state: State, api: PlainDcp, scratch: str) -> Iterator[Contender]:
    if rivals := list(peers.lightning(state)):
        resources = IoResources(api.config)
        yield Contender(
            "file",
            "ours",
            lambda directory: lambda: save_file(state, rank_file(directory, ".ckpt"), resources),
            lambda directory: torch.load(rank_file(directory, ".ckpt"), weights_only=True),
        )
        yield from rivals


PARTS = {"save": save, "async": async_save, "local": local.contenders, "load": load, "file": single_file}


def _spin(seconds: float) -> tuple[int, float]:
    """Pure Python, which never offers the GIL. Returns its turns and the longest gap between two."""
    turns, longest, last = 0, 0.0, time.perf_counter()
    end = last + seconds
    while last < end:
        now = time.perf_counter()
        turns, longest, last = turns + 1, max(longest, now - last), now
    return turns, longest


def _spin_until_saved(pending: Any, idle_rate: float) -> Figures:
    turns, spun_s, longest = 0, 0.0, 0.0
    while True:
        started = time.perf_counter()
        more, gap = _spin(_STEP_S)
        turns, spun_s, longest = turns + more, spun_s + time.perf_counter() - started, max(longest, gap)
        if pending.poll():
            return {"loop_rate_lost": 1 - turns / spun_s / idle_rate, "longest_gap_s": longest}
