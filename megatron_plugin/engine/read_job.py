"""One rank's reading from storage: read a block, have it checked, and copy it to its targets."""

import collections
import functools
import itertools
import operator
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from ..errors import FastCkptError, LoadError
from ..format.layout import PAGE
from ..stores.base import Input, Store
from .copies import Later
from .large_tensor import Form, LargeTensor
from .reader import MAX_GAP_BYTES, Request
from .reading import Reading
from .resources import IoResources
from .spans import Item, Span, spans
from .staging import Slot
from .workers import Workers

_LOOK_AGAIN_S = 0.25
Task = Callable[[Slot], Later]


class _OpenFile(NamedTuple):
    input: Input
    requests: list[Request]
    large: list[Request]
    forms: list[Future[Form | None]]  # of the first few of those


class _Running(NamedTuple):
    future: Future[Later]
    slot: Slot
    file: _OpenFile


class _Ring:
    """The slots that a load cycles through. Loads and saves on other threads may use them too."""

    def __init__(self, resources: IoResources, workers: Workers, blocks: int, *, pinned: bool) -> None:
        self._resources = resources
        self._get_slots = functools.partial(resources.ring, workers, blocks, pinned=pinned)
        self._pool, self._slots = resources.pool, self._get_slots()
        self._next = 0

    def __len__(self) -> int:
        return len(self._slots)

    def take_if_free(self, seconds: float = 0.0) -> Slot | None:
        slot = self._slots[self._next % len(self._slots)]
        if not slot.lock.acquire(timeout=seconds):
            return None
        self._next += 1
        return slot

    def wait_and_take(self) -> Slot:
        resources, started = self._resources, time.monotonic()
        while not (slot := self.take_if_free(min(_LOOK_AGAIN_S, resources.config.timeout))):
            if self._pool is not resources.pool:  # Whoever has the slot may have been interrupted.
                self._pool, self._slots = resources.pool, self._get_slots()
            elif time.monotonic() - max(started, resources.last_progress) > resources.config.timeout:
                raise LoadError("no block came free within the timeout; a save or another load is stuck")
        return slot


class ReadJob:
    """`shared` says that other ranks read the same bytes, which the page cache should then serve."""

    def __init__(self, resources: IoResources, store: Store, *, shared: bool = False) -> None:
        self.nbytes = 0  # that it has read from storage
        self.reading = reading = Reading(resources, store, shared=shared)
        self.block_size, self.staging_limit = reading.resources.block_size, reading.resources.staging_limit
        self._workers = reading.workers
        self._opening = collections.deque[Future[_OpenFile]]()  # ahead of the file that is being read
        self._open = collections.deque[_OpenFile]()
        self._running = collections.deque[_Running]()

    def run(self, *passes: Sequence[Request]) -> None:
        """Each pass ends before the next begins. If this raises, the targets hold old and new values."""
        reading, unconfirmed = self.reading, self.reading.unpacker.unconfirmed
        try:
            for requests in passes:
                self._read(requests)
                if unconfirmed:
                    reading.may_guess = False
                    self._read(unconfirmed)
                    reading.may_guess, unconfirmed[:] = True, []
        except FastCkptError:
            raise
        except BaseException:
            reading.resources.abandon()  # An interrupt may have come between taking a lock and noting it.
            raise
        finally:
            if reading.larger:  # no save can use its blocks
                reading.larger.release()

    def _read(self, requests: Sequence[Request]) -> None:
        resources = self.reading.resources
        targets = [target for request in requests for target, _ in request.targets]
        on_device = not all(map(resources.device.is_host, targets))
        blocks = sum([request.extent[2] for request in requests]) // self.reading.span_bytes + len(requests)
        ring = _Ring(resources, self._workers, blocks, pinned=on_device)
        try:
            for file in self._files(requests):
                for task in self._tasks(file):
                    self._drain(keep=len(ring) - 1)
                    if not (slot := ring.take_if_free()):
                        # Two loads that waited with slots in hand would wait for each other.
                        self._drain(keep=0)
                        slot = ring.wait_and_take()
                    self._running.append(_Running(self._workers.submit(task, slot), slot, file))
            self._drain(keep=0)
        finally:
            self._stop()

    def _files(self, requests: Sequence[Request]) -> Iterator[_OpenFile]:
        """Each reader opens one ahead. Besides those, only files with a block in the ring are open."""
        ordered = sorted(requests, key=operator.attrgetter("extent"))
        groups = (list(group) for _, group in itertools.groupby(ordered, operator.attrgetter("extent.file")))
        while True:
            for group in itertools.islice(groups, self._workers.threads.writers - len(self._opening)):
                self._opening.append(self._workers.submit(self._open_file, group))
            if not self._opening:
                return
            self._open.append(self.reading.result(self._opening[0]))
            self._opening.popleft()
            yield self._open[-1]

    def _open_file(self, requests: list[Request]) -> _OpenFile:
        """Runs on a reader."""
        large = self.reading.large_ones(requests)
        opened = _OpenFile(self.reading.open(requests), requests, large, [])
        self._look_ahead(opened, done=0)
        return opened

    def _look_ahead(self, file: _OpenFile, done: int) -> None:
        """Not all forms are read at once, which would leave the storage idle before the first block."""
        for request in file.large[len(file.forms) : done + self._workers.threads.writers]:
            file.forms.append(self.reading.form_of(request, file.input))

    def _drain(self, keep: int) -> None:
        while len(self._running) > keep:
            future, slot, file = self._running[0]
            while self._open[0] is not file:
                self._open.popleft().input.close()
            for step in self.reading.result(future):
                step()
            self._running.popleft()
            slot.lock.release()

    def _stop(self) -> None:
        """No reader may still write to the targets when the caller tries another checkpoint."""
        reading = self.reading
        reading.settle([*(running.future for running in self._running), *self._opening])
        while self._opening:
            opening = self._opening.pop()
            if opening.done() and not opening.cancelled() and not opening.exception():
                self._open.append(opening.result())
        reading.settle(future for file in self._open for future in file.forms)
        while self._running and not reading.is_hung:
            self._running.pop().slot.lock.release()
        while self._open and not reading.is_hung:
            self._open.pop().input.close()

    def _tasks(self, file: _OpenFile) -> Iterator[Task]:
        unusual: list[Request] = []
        items = self._items(file, unusual) if file.large else file.requests
        for span in spans(items, self.reading.span_bytes, PAGE if self.reading.is_sparse else MAX_GAP_BYTES):
            self.nbytes += span.wanted_bytes
            yield functools.partial(self._read_span, file.input, span)
        for request in unusual:
            self.nbytes += request.extent.length
            yield lambda _, request=request: [functools.partial(self._read_whole, file.input, request)]  # type: ignore[misc]

    def _items(self, file: _OpenFile, unusual: list[Request]) -> Iterator[Item]:
        done, reading = 0, self.reading
        for request in file.requests:
            if done == len(file.large) or request is not file.large[done]:
                yield request
                continue
            form, done = reading.result(file.forms[done]), done + 1
            self._look_ahead(file, done)
            if not form:
                unusual.append(request)
            elif form.read_from is not request and not form.head:
                reading.unpacker.unconfirmed.append(request)
            else:
                if (tensor := LargeTensor(request, form)).is_partial:
                    file.input.stop_reading_ahead()
                yield tensor

    def _read_span(self, file: Input, span: Span, slot: Slot) -> Later:
        return self.reading.unpacker.unpack(span, self.reading.read(file, span, slot.memory))

    def _read_whole(self, file: Input, request: Request) -> None:
        _, offset, length, _ = request.extent
        with self.reading.reader.naming(request):
            content = file.read(offset, length)
        for step in self.reading.unpacker.unpack(Span(request, offset, offset + length, [request]), content):
            step()
