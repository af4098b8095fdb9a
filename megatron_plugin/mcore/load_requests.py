"""Where `FastLoadStrategy` follows Megatron's own load: it runs that, or takes its order."""

import collections
import contextvars
import functools
import inspect
from typing import Any

import torch
from torch.distributed.checkpoint import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from ..engine.reader import Request
from ..format.index import Index, TensorEntry
from ..patching.patch import substitute
from ..patching.rebind import Overlay
from . import compat
from .plan import stored_shape

ShardReads = list[tuple[Any, list[Request]]]  # Each `ShardedTensor`, with the reads that fill it.

_reader = contextvars.ContextVar[Any]("fast-ckpt reader", default=None)


def load_through(reader: Any, strategy: Any, *args: Any, **kwargs: Any) -> Any:
    """Call stock's `load` method, as a trainer may have patched it. One rank may do this alone."""
    _attach()
    context = contextvars.copy_context()
    context.run(_reader.set, reader)
    return context.run(compat.StockLoadStrategy.load, strategy, *args, **kwargs)


def in_stocks_order(
    reads: list[Request],
    of_tensors: ShardReads,
    conflicting: list[list[Request]],
    state: dict[str, Any],
    index: Index,
) -> list[Request]:
    """`reads` as stock's plan has them: key by key, sorted or in the order of `state`."""
    by_key: dict[str, list[Request]] = {
        getattr(shard, "unique_key", shard.key): []
        for shard in compat.dist_checkpointing.dict_utils.nested_values(state)
        if isinstance(shard, compat.mapping.ShardedBase)
    }
    for read in reads:
        by_key.setdefault(read.key, []).append(read)
    # Asking torch is slow, and the order within most keys decides nothing.
    unsure = {key for key, own in by_key.items() if len({read.extent.file for read in own}) > 1}
    for group in conflicting:
        unsure |= {key for key, count in collections.Counter(read.key for read in group).items() if count > 1}
    shards: dict[str, ShardReads] = {}
    for shard, own in of_tensors:
        if shard.key in unsure:
            shards.setdefault(shard.key, []).append((shard, own))
    for key, its_shards in shards.items():
        by_key[key] = _as_torch_plans(key, its_shards, index.tensors[key])
    return [read for key in (sorted(by_key) if _stock_sorts_keys() else by_key) for read in by_key[key]]


@functools.cache
def _stock_sorts_keys() -> bool:
    """Torch's `load` does, and its older `load_state_dict` doesn't. A checkout's version may not tell."""
    try:
        return "checkpoint.load_state_dict(" not in inspect.getsource(compat.stock)
    except OSError:
        return compat.VERSION >= (0, 21)


def _as_torch_plans(key: str, shards: ShardReads, entry: TensorEntry) -> list[Request]:
    """One key's reads in the order of torch's plan, which differs between its versions."""
    chunks = list(entry.chunks.values())
    stored = [ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(chunk.sizes)) for chunk in chunks]
    wanted = [
        ChunkStorageMetadata(torch.Size(s.global_offset), torch.Size(stored_shape(s))) for s, _ in shards
    ]
    described = TensorStorageMetadata(TensorProperties(entry.dtype), torch.Size(entry.shape), stored)
    positions = {
        (item.dest_index.index, chunks[item.storage_index.index or 0].extent): position
        for position, item in enumerate(create_read_items_for_chunk_list(key, described, wanted))
    }
    numbered = [(number, read) for number, (_, reads) in enumerate(shards) for read in reads]
    numbered.sort(key=lambda pair: positions.get((pair[0], pair[1].extent), 0))
    return [read for _, read in numbered]


@functools.cache
def _attach() -> None:
    """A rebound copy would not reach a method that a trainer has wrapped. Other callers see no change."""
    compat.wrap_reader_choice(lambda original, *args, **kwargs: _reader.get() or original(*args, **kwargs))
    dcp = compat.stock.checkpoint

    def load(name: str, *args: Any, **kwargs: Any) -> Any:
        alone = {"no_dist": True} if _reader.get() else {}  # Newer Megatrons pass this themselves.
        return getattr(dcp, name)(*args, **kwargs | alone)

    loads = {name: functools.partial(load, name) for name in ("load", "load_state_dict")}
    substitute(compat.stock, "checkpoint", Overlay(dcp, **loads))
