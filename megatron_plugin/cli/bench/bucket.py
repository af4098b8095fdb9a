"""Who is compared in a bucket. The limit there is our client's bare transfer of as many bytes."""

import functools
import itertools
import os
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy
import torch
import torch.distributed as dist
from zlib_ng.zlib_ng import crc32

from ...format.metadata import DATA_SUFFIX
from ..scratch import served_bucket
from . import bucket_peers, floors, limits, lineup
from .apis import Action, Megatron, PlainDcp
from .contender import Contender, State, blank, rank_file, state_bytes
from .lineup import Lineup

_TUNINGS = ((16, 8 << 20), (4, 16 << 20))  # requests at once and their size; the fastest counts
_DOWNLOAD_BYTES = 32 << 20


def save(state: State, api: PlainDcp, scratch: str) -> Lineup:
    return {
        "ours": lambda: [
            Contender("save", "ours", api.saver(state), functools.partial(_read_back, state, api))
        ],
        "stock": lambda: bucket_peers.msc_saves(state, api, (1,)),
        "stock-threads": lambda: bucket_peers.msc_saves(state, api, (bucket_peers.TUNED_THREADS,)),
        "s3torchconnector": lambda: bucket_peers.connector_saves(state, scratch),
        "limits": lambda: _bare("save", functools.partial(_upload, state_bytes(state))),
    }


def async_save(state: State, api: PlainDcp, scratch: str) -> Lineup:
    if not isinstance(api, Megatron):
        return lineup.async_save(state, api, scratch)

    def unprepared() -> Iterator[Contender]:
        """Its added memory includes the snapshot."""
        strategy = api.strategy()

        def ready(directory: str) -> Action:
            start = api.async_save(state, directory, strategy)
            return lambda: start().wait

        yield Contender("async", "ours, memory not prepared", ready, close=strategy.close)

    return {
        **lineup.our_async_saves(state, api, functools.partial(_read_back, state, api)),
        "unprepared": unprepared,
        "limits": lambda: [lineup.one_copy(state)],
    }


def load(state: State, api: PlainDcp, scratch: str) -> Lineup:
    """All read the same objects. What the server has cached is not ours to drop."""
    checkpoint, targets = lineup.save_input(state, api, scratch), blank(state)

    def contender(name: str, loader: Callable[[State, str], Action]) -> Contender:
        def ready(_: str) -> Action:
            torch._foreach_zero_(list(targets.values()))
            return loader(targets, checkpoint)

        return Contender("cold load", name, ready, lambda _: targets)

    return {
        "ours": lambda: [contender(*named) for named in api.loaders().items() if named[0] != "stock"],
        "stock": lambda: bucket_peers.msc_load(api, contender),
        "s3torchconnector": lambda: bucket_peers.connector_load(scratch, contender),
        "limits": lambda: [
            *_bare("cold load", functools.partial(_download, checkpoint, None)),
            *_checked_downloads(checkpoint, state),
        ],
    }


PARTS = {"save": save, "async": async_save, "load": load, "cold-load": load}


def _bare(
    group: str, ready: Callable[[int, int, str], Action], kind: str = limits.BARE_TRANSFER
) -> Iterator[Contender]:
    for requests, size in _TUNINGS:
        name = f"{kind}, {requests} x {size >> 20} MiB"
        yield Contender(group, name, functools.partial(ready, requests, size))


def _checked_downloads(checkpoint: str, state: State) -> Iterator[Contender]:
    """The bare transfer, with the CRC and the one copy that any verified load needs."""
    if all(tensor.is_cpu for tensor in state.values()):
        memory = numpy.ones(
            sum(count for _, _, count in _own_ranges(checkpoint, _DOWNLOAD_BYTES)), numpy.uint8
        )
        yield from _bare("cold load", functools.partial(_download, checkpoint, memory), floors.NAME)


def _upload(nbytes: int, requests: int, size: int, directory: str) -> Action:
    store, warm = served_bucket(directory), itertools.cycle(limits.warm_blocks(2, size))
    parts = [next(warm)[: nbytes - start] for start in range(0, nbytes, size)]
    options = {"use_multipart": len(parts) > 1, "chunk_size": size, "max_concurrency": requests}
    return lambda: store.bucket.put(store.key_of(rank_file("", ".raw")), iter(parts), only_if=None, **options)


def _own_ranges(checkpoint: str, size: int) -> list[tuple[str, int, int]]:
    store, own = served_bucket(checkpoint), f"__{dist.get_rank()}_"
    return [
        (store.key_of(name), start, min(size, stored.size - start))
        for name, stored in store.bucket.tree(store.key_of("")).items()
        if name.startswith(own) and name.endswith(DATA_SUFFIX)
        for start in range(0, stored.size, size)
    ]


def _download(checkpoint: str, memory: numpy.ndarray | None, requests: int, size: int, _: str) -> Action:
    """Without `memory`, it drops what it fetches."""
    bucket, ranges = served_bucket(checkpoint).bucket, _own_ranges(checkpoint, size)
    places = list(itertools.accumulate((count for _, _, count in ranges), initial=0))

    def fetch(part: tuple[str, int, int], at: int) -> None:
        def take(chunk: Any) -> None:
            nonlocal at
            if memory is not None:
                memory[at : at + len(chunk)] = values = numpy.frombuffer(chunk, numpy.uint8)
                crc32(values.data)
                at += len(chunk)

        bucket.get_range(*part, take)

    def download() -> None:
        with ThreadPoolExecutor(requests) as threads:
            list(threads.map(fetch, ranges, places))

    return download


def _read_back(state: State, api: PlainDcp, url: str) -> State:
    """The stock loader gets a plain copy of the objects on a local disk."""
    if not api.stock_reads_back:
        return api.read_back(state, url)
    store = served_bucket(url)
    with tempfile.TemporaryDirectory(prefix="fast-ckpt-bench-") as copy:
        for name, stored in store.bucket.folder(store.key_of(""))[0].items():
            with open(os.path.join(copy, name), "wb") as file:
                for start in range(0, stored.size, _DOWNLOAD_BYTES):
                    store.bucket.get_range(store.key_of(name), start, _DOWNLOAD_BYTES, file.write)
        return api.read_back(state, copy)
