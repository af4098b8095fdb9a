"""Who is compared with whom. A part makes only the kinds of contender that are asked for."""

import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterator

import torch

from . import busy_loop, floors, limits, local, peers, pytorch_peer, single_files, switched
from .apis import Action, Megatron, PlainDcp
from .contender import Absent, Contender, Lineup, State, blank, input_directory, state_bytes

_STOCK_THREADS = (2, 4, 8)


def save(state: State, api: PlainDcp, scratch: str) -> Lineup:
    reads, nbytes = functools.partial(api.read_back, state), state_bytes(state)
    device = Contender("save", "device limit", lambda directory: limits.raw_write(directory, nbytes))
    return {
        "ours": lambda: [Contender("save", "ours", api.saver(state), reads)],
        "stock": lambda: [Contender("save", "stock", api.stock_saver(state, None))],
        "stock-threads": lambda: [
            Contender("save", f"stock, {threads} threads", api.stock_saver(state, threads))
            for threads in _STOCK_THREADS
        ],
        "switch": lambda: switched.saves(state, api, reads),
        "torch.save": lambda: [peers.torch_save(state)],
        "fastpersist": lambda: peers.fast_persist(state),
        "torch-checkpointing": lambda: pytorch_peer.saves(state),
        "limits": lambda: [device, *floors.saves(state)],
    }


def async_save(state: State, api: PlainDcp, scratch: str) -> Lineup:
    if not isinstance(api, Megatron):
        return {"ours": lambda: [Absent("async", "ours", "megatron-core is not installed")]}
    return {
        **our_async_saves(state, api, functools.partial(api.read_back, state)),
        "switch": lambda: [switched.async_save(state, api)],
        "dcp-async": lambda: peers.dcp_async(state),
        "nvrx": lambda: peers.nvrx(state, api),
        "torch-checkpointing": lambda: pytorch_peer.async_saves(state),
        "limits": lambda: [one_copy(state)],
    }


def our_async_saves(state: State, api: Megatron, reads: Callable[[str], State]) -> Lineup:
    strategy = api.strategy()

    @functools.cache
    def prepare() -> None:
        strategy.prepare(api.sharded(state))
        busy_loop.wait_for_background_work()

    def idle(directory: str) -> Action:
        prepare()
        start = api.async_save(state, directory, strategy)
        return lambda: start().wait

    def busy(directory: str) -> Action:
        prepare()
        start, idle_rate = api.async_save(state, directory, strategy), busy_loop.idle_rate()
        return lambda: functools.partial(busy_loop.spin_until, start().poll, idle_rate)

    return {
        "ours": lambda: [Contender("async", "ours", idle, reads, strategy.close)],
        "busy-loop": lambda: [Contender("async", "ours, beside a busy loop", busy, close=strategy.close)],
    }


def one_copy(state: State) -> Contender:
    copy = limits.one_copy(state)
    return Contender("async", "one copy", lambda _: copy)


def load(state: State, api: PlainDcp, scratch: str, caches: tuple[str, ...] = ("cold", "warm")) -> Lineup:
    checkpoint, targets = save_input(state, api, scratch), blank(state)

    def ready(loader: Callable[[State, str], Action], cache: str, _: str) -> Action:
        torch._foreach_zero_(list(targets.values()))
        limits.set_cache(checkpoint, warm=cache == "warm")
        return loader(targets, checkpoint)

    def loads(kind: str) -> Iterator[Contender]:
        for cache in caches:
            for name, loader in api.loaders().items():
                if name.startswith(kind):
                    prepared = functools.partial(ready, loader, cache)
                    yield Contender(f"{cache} load", name, prepared, lambda _: targets)

    raw = functools.partial(ready, lambda _, path: limits.raw_read(path), "cold")
    return {
        "ours": lambda: loads("ours"),
        "stock": lambda: loads("stock"),
        "limits": lambda: [
            Contender("cold load", "device limit", raw),
            *floors.loads(state, targets, input_directory(scratch)),
        ],
    }


def save_input(state: State, api: PlainDcp, scratch: str) -> str:
    checkpoint = os.path.join(input_directory(scratch), "ours")
    with contextlib.redirect_stdout(io.StringIO()):  # our console line
        api.saver(state)(checkpoint)()
    return checkpoint


def local_tier(state: State, api: PlainDcp, scratch: str) -> Lineup:
    return {
        "ours": lambda: local.contenders(state, api, scratch),
        "nvrx": lambda: peers.nvrx_local(state, api),
    }


PARTS: dict[str, Callable[[State, PlainDcp, str], Lineup]] = {
    "save": save,
    "async": async_save,
    "local": local_tier,
    "load": load,
    "cold-load": functools.partial(load, caches=("cold",)),
    "file": single_files.saves,
    "file-load": single_files.loads,
}
