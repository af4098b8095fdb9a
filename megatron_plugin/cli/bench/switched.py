"""The stock calls as `FAST_CKPT=1` routes them. Calls from this package are never routed by themselves."""

import functools
from collections.abc import Callable, Iterator

import torch.distributed.checkpoint as dcp

from ...switch import dcp_calls
from .apis import Action, Megatron, PlainDcp
from .contender import Contender, State, blank


def saves(state: State, api: PlainDcp, reads: Callable[[str], State]) -> Iterator[Contender]:
    if isinstance(api, Megatron):
        from ...switch import megatron_calls

        def ready(directory: str) -> Action:
            arguments = api.sharded(state), directory, api.compat.StockSaveStrategy("torch_dist", 1)
            return lambda: megatron_calls.save(api.compat.stock_save, *arguments)

        yield Contender("save", "switch: dist_checkpointing.save", ready, reads)
    yield Contender(
        "save",
        "switch: dcp.save",
        lambda directory: lambda: dcp_calls.save(dcp.save, state, checkpoint_id=directory),
        functools.partial(_read_back, state, api),
    )
    yield Contender("save", "dcp.save", lambda directory: lambda: dcp.save(state, checkpoint_id=directory))


def async_save(state: State, api: PlainDcp) -> Contender:
    def ready(directory: str) -> Action:
        return lambda: dcp_calls.async_save(dcp.async_save, state, checkpoint_id=directory).result

    reads = functools.partial(_read_back, state, api)
    return Contender("async", "switch: dcp.async_save", ready, reads, dcp_calls.checkpointer().close)


def _read_back(state: State, api: PlainDcp, directory: str) -> State:
    """A plain DCP checkpoint needs torch's loader as stock's, also where Megatron is installed."""
    if not api.stock_reads_back:
        return api.read_back(state, directory)
    dcp.load(targets := blank(state), checkpoint_id=directory)
    return targets
