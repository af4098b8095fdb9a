"""Ranks that want the same bytes each read a share of them, and pass it around their ring.

What travels is the files' own bytes, so each rank checks all that it loads. A rank that fails goes on passing
parcels, which it marks as empty, so that no other rank waits for it. It raises at the end, and the caller
must then tell all ranks, because one that was given an empty parcel raises nothing.
"""

import collections
import contextlib
import itertools
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch

from ..distributed.ranks import Ranks
from ..distributed.ring import Ring, connect
from ..errors import LoadError
from ..format.layout import PAGE, round_up
from ..stores.base import Input
from .copies import Later
from .large_tensor import LargeTensor
from .reader import Request
from .reading import Reading
from .replicas import Offer, Share
from .spans import Item, Span, spans
from .staging import Pool, Slot

_MOST_BYTES = 128 << 20
_FEWEST_SLOTS = 4


@dataclass
class _Parcel:
    """Spans that fit into one block, each from a page of its own. A last byte says that it is not empty."""

    spans: list[tuple[int, Span]] = field(default_factory=list)  # each with its place in the block
    nbytes: int = 0


@dataclass
class _Held:
    parcel: _Parcel
    slot: Slot
    tasks: list[Future[Any]] = field(default_factory=list)  # that use the slot

    @property
    def message(self) -> memoryview:
        return self.slot.memory[: self.parcel.nbytes + 1]


class Exchange:
    """One rank's part. Call `prepare`, `offer` and `run`, and give what that returns to a `ReadJob`."""

    def __init__(self, reading: Reading) -> None:
        self.nbytes = 0  # that it has read from storage
        self._reading = reading
        self._offered: list[Item] = []
        self._own: list[Request] = []
        self._error: Exception | None = None
        self._is_over = False  # This rank or another has failed.
        # A rank that waited for slots that other threads may have would stall the ring.
        fitting = min(_MOST_BYTES, reading.resources.staging_limit) // reading.resources.block_size
        count = max(_FEWEST_SLOTS, min(fitting, 2 * reading.workers.threads.writers + 2))
        self._pool = Pool(reading.resources.block_size)
        self._zeros, *self._free = self._pool.first(count + 1)
        self._most_ahead = (count - 2) * 2 // 3
        self._buffers: torch.Tensor | None = None
        self._unpacking = collections.deque[_Held]()
        self._tasks: set[Future[Any]] = set()
        self._files: dict[str, Future[Input]] = {}
        self._last_reads: dict[str, _Parcel] = {}

    def offer(self, requests: Sequence[Request]) -> list[Offer]:
        """Describe what this rank can share. Ranks with equal descriptions will cut them into equal spans."""
        reading, extents, described = self._reading, set[object](), list[Offer]()
        ordered = sorted(requests, key=operator.attrgetter("extent"))
        forms = {id(r): reading.form_of(r) for r in reading.large_ones(ordered)}
        try:
            for request in ordered:
                item: Item | None = None if request.extent in extents else request
                if item and id(request) in forms:
                    form = reading.result(forms[id(request)])
                    # Taken as a guess, so that storage is asked again if the bytes that arrive are wrong.
                    item = LargeTensor(request, form._replace(read_from=None)) if form and form.head else None
                if item:
                    extents.add(request.extent)
                    self._offered.append(item)
                    ranges = item.ranges if isinstance(item, LargeTensor) else ()
                    described.append(
                        (request.extent.length, (*request.extent[:2], ranges, reading.span_bytes))
                    )
                else:
                    self._own.append(request)
        finally:
            reading.settle(forms.values())
        return described

    def prepare(self, device: torch.device) -> None:
        """All ranks must pass their blocks on the same kind of device."""
        if device.type != "cpu":
            self._pool.first(1, pin_for=self._reading.resources.device)
            self._buffers = torch.zeros(2, self._pool.block_size, dtype=torch.uint8, device=device)

    def run(self, ranks: Ranks, shares: list[Share]) -> list[Request]:
        """Returns the requests that are left for this rank to read alone."""
        connect(ranks, self._buffers)
        shared = {position for _, items in shares for position in items}
        self._own += [_request(item) for n, item in enumerate(self._offered) if n not in shared]
        self._reading.is_sparse = bool(shares)
        try:
            for seat, items in shares:
                self._share(Ring(ranks, seat, self._buffers), [self._offered[n] for n in items])
            while self._unpacking:
                self._finish_oldest()
        finally:
            self._stop()
        if self._error:
            raise self._error
        if self._is_over:
            self._reading.unpacker.unconfirmed.clear()
        return [] if self._is_over else self._own

    def _share(self, ring: Ring, items: list[Item]) -> None:
        """In each round, every member puts one parcel of its part on its way around."""
        parts = self._parts(items, ring.size)
        unread, ahead = iter(parts[ring.position]), collections.deque[_Held]()
        self._last_reads = {
            _file(span): parcel for parcel in parts[ring.position] for _, span in parcel.spans
        }
        for parcels in itertools.zip_longest(*parts):
            ahead.extend(map(self._start_reading, itertools.islice(unread, self._most_ahead - len(ahead))))
            held = self._once_read(ahead.popleft()) if ahead else None
            for step in range(1, ring.size):
                coming = parcels[(ring.position - step) % ring.size]
                arriving = _Held(coming, self._take_slot()) if coming else None
                self._unpack(held)
                outgoing = self._outgoing(held) if held else None
                has_arrived = ring.pass_along(outgoing, arriving.message if arriving else None)
                self._is_over |= bool(arriving and not (has_arrived and arriving.message[-1]))
                self._note_broken_links(ring)
                self._unpacking.extend([held] if held else [])
                held = arriving
            self._unpack(held)
            self._unpacking.extend([held] if held else [])

    def _parts(self, items: list[Item], count: int) -> list[list[_Parcel]]:
        """Each member reads neighbouring bytes, which suits a storage client that reads ahead."""
        by_file = itertools.groupby(items, lambda item: _request(item).extent.file)
        cut = [span for _, own in by_file for span in spans(own, self._reading.span_bytes, PAGE)]
        parcels = [_Parcel()]
        for span in cut:
            room = round_up(span.start % PAGE + span.stop - span.start)
            if parcels[-1].nbytes + room >= self._reading.resources.block_size:
                parcels.append(_Parcel())
            parcels[-1].spans.append((parcels[-1].nbytes, span))
            parcels[-1].nbytes += room
        return [parcels[n * len(parcels) // count : (n + 1) * len(parcels) // count] for n in range(count)]

    def _start_reading(self, parcel: _Parcel) -> _Held:
        held = _Held(parcel, self._take_slot())
        for at, span in () if self._is_over else parcel.spans:
            if (name := _file(span)) not in self._files:
                self._files[name] = self._reading.workers.submit(self._reading.open, [span.first])
            held.tasks.append(self._submit(self._read, self._files[name], span, held.slot.memory[at:]))
            self.nbytes += span.wanted_bytes
        return held

    def _read(self, opening: Future[Input], span: Span, memory: memoryview) -> None:
        """Runs on a reader, after another has begun to open the file."""
        file, reader = opening.result(), self._reading.reader
        if span.stop > file.size:
            for request in (*span.whole, *(part.tensor.request for part in span.slices)):
                with reader.naming(request):
                    file.check_holds(request.extent.offset, request.extent.length)
        self._reading.read(file, span, memory)

    def _once_read(self, held: _Held) -> _Held:
        self._wait_for(held)
        for name in {_file(span) for _, span in held.parcel.spans}:
            if self._last_reads[name] is held.parcel and not self._is_over:
                self._attempt(self._files.pop(name).result().close)
        return held

    def _unpack(self, held: _Held | None) -> None:
        if held and not self._is_over:
            held.tasks.append(self._submit(self._unpack_spans, held))

    def _outgoing(self, held: _Held) -> memoryview:
        """After a failure, readers may still be writing to any other slot."""
        if self._is_over:
            return self._zeros.memory[: len(held.message)]
        held.message[-1] = 1
        return held.message

    def _unpack_spans(self, held: _Held) -> Later:
        later = Later()
        for at, span in held.parcel.spans:
            block = held.slot.memory[at + span.start % PAGE :][: span.stop - span.start]
            later += self._reading.unpacker.unpack(span, block, is_secondhand=True)
        return later

    def _take_slot(self) -> Slot:
        while not self._free:
            self._finish_oldest()
        return self._free.pop()

    def _finish_oldest(self) -> None:
        self._wait_for(held := self._unpacking.popleft())
        self._free.append(held.slot)

    def _wait_for(self, held: _Held) -> None:
        def finish(task: Future[Later | None]) -> None:
            for step in self._reading.result(task) or ():
                step()
            self._tasks.remove(task)

        while held.tasks and not self._is_over:
            self._attempt(finish, held.tasks.pop(0))

    def _submit(self, task: Callable[..., Any], *arguments: Any) -> Future[Any]:
        self._tasks.add(future := self._reading.workers.submit(task, *arguments))
        return future

    def _attempt(self, action: Callable[..., object], *arguments: Any) -> None:
        try:
            action(*arguments)
        except Exception as error:
            self._error, self._is_over = self._error or error, True

    def _note_broken_links(self, ring: Ring) -> None:
        for rank, cause in ring.broken.items():
            broken = LoadError(f"the link to rank {rank} broke ({str(cause).splitlines()[0]})")
            self._error, self._is_over = self._error or broken, True

    def _stop(self) -> None:
        """No reader may still write to the targets when the caller tries another checkpoint."""
        self._reading.settle([*self._tasks, *self._files.values()])
        for opening in () if self._reading.is_hung else self._files.values():
            with contextlib.suppress(Exception):  # It was cancelled, or has failed.
                opening.result().close()


def _request(item: Item) -> Request:
    return item.request if isinstance(item, LargeTensor) else item


def _file(span: Span) -> str:
    return span.first.extent.file
