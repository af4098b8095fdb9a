"""Makes a parallel load end as torch's serial one does.

Torch takes the files in the order in which its plan first names them, and each file's items in the plan's
order. Where two items go to the same memory, the later one stays.

A *read* is a `Request` with either one target, all of which it fills, or a `deliver`.
"""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from . import overlaps
from .read_job import ReadJob
from .reader import Request

# Items that arrive before their turn wait in memory, so no more than this is read ahead.
_WINDOW_BYTES = 512 << 20
_item = operator.attrgetter("key", "extent", "shape")


def conflicts(reads: Sequence[Request]) -> list[list[Request]]:
    """The groups of reads whose order may decide what their targets hold afterwards."""
    copies = [read for read in reads if read.targets]
    groups = overlaps.overlapping([read.targets[0][0] for read in copies])
    return [
        [copies[number] for number in group]
        for group in groups
        if len({_effect(copies[number]) for number in group}) > 1
    ]


def passes(job: ReadJob, reads: Sequence[Request], conflicting: list[list[Request]]) -> list[list[Request]]:
    """What `job` must run for `reads`, which are in the plan's order. It is usually one pass."""
    copying = [[read for read in reads if read.targets]]
    deliveries = [read for read in reads if read.deliver]
    if conflicting or len(deliveries) > 1:
        files = {file: n for n, file in enumerate(dict.fromkeys([read.extent.file for read in reads]))}
        deliveries.sort(key=lambda read: files[read.extent.file])
        if conflicting:
            copying = _copy_passes(sorted(copying[0], key=lambda read: files[read.extent.file]), conflicting)
    windows = _windows(deliveries, min(_WINDOW_BYTES, job.staging_limit))
    return [
        _merged(copied) + _deliveries(window, job.block_size)
        for copied, window in itertools.zip_longest(copying, windows, fillvalue=list[Request]())
    ]


def _effect(read: Request) -> tuple[object, ...]:
    target, origin = read.targets[0]
    return read.extent, origin, target.data_ptr(), target.dtype, target.shape, target.stride()


def _copy_passes(reads: list[Request], conflicting: list[list[Request]]) -> list[list[Request]]:
    positions = {id(read): position for position, read in enumerate(reads)}
    turns: dict[int, int] = {}
    for group in conflicting:
        ordered = sorted(group, key=lambda read: positions[id(read)])
        targets = [read.targets[0][0] for read in ordered]
        turns.update(zip(map(id, ordered), overlaps.turns(targets), strict=True))
    passes: list[list[Request]] = [[] for _ in range(max(turns.values()) + 1)]
    for read in reads:
        passes[turns.get(id(read), 0)].append(read)
    return passes


def _merged(reads: list[Request]) -> list[Request]:
    """One request for each stored item."""
    if len({read.extent for read in reads}) == len(reads):
        return reads
    requests: dict[object, Request] = {}
    for read in reads:
        if (first := requests.setdefault(_item(read), read)) is not read:
            first.targets += read.targets
    return list(requests.values())


def _windows(reads: list[Request], nbytes: int) -> Iterator[list[Request]]:
    if sum(read.extent.length for read in reads) <= nbytes:
        yield reads
        return
    window, extents, total = list[Request](), set[object](), 0
    for read in reads:
        if read.extent not in extents:
            if window and total + read.extent.length > nbytes:
                yield window
                window, extents, total = [], set(), 0
            extents.add(read.extent)
            total += read.extent.length
        window.append(read)
    yield window


def _deliveries(reads: list[Request], block_size: int) -> list[Request]:
    """One request for each stored item, which hands that to all of its reads when their turn has come."""
    items = list(map(_item, reads))
    last_reads = dict(zip(items, itertools.count()))
    in_order = _InOrder([read.deliver for read in reads], list(map(last_reads.__getitem__, items)))
    for last in last_reads.values():
        reads[last].deliver = functools.partial(
            in_order.arrive, last, reads[last].extent.length <= block_size
        )
    return [reads[last] for last in last_reads.values()]


class _InOrder:
    """Calls each of `delivers` with the item that it `needs`, in whichever order the items arrive.

    An item is known by the position of the last call that needs it.
    """

    def __init__(self, delivers: list[Any], needs: list[int]) -> None:
        self._delivers, self._needs = delivers, needs
        self._arrived: dict[int, Any] = {}
        self._due = 0

    def arrive(self, item: int, lies_in_a_block: bool, content: Any) -> None:
        arrived, needs, due = self._arrived, self._needs, self._due
        arrived[item] = content
        while due < len(needs) and (needed := needs[due]) in arrived:
            self._delivers[due](arrived.pop(needed) if needed == due else arrived[needed])
            due += 1
        self._due = due
        if item in arrived and lies_in_a_block:  # The block is about to be filled again.
            is_tensor = isinstance(content, torch.Tensor)
            arrived[item] = content.clone() if is_tensor else memoryview(bytes(content))
