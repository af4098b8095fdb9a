"""One rank's reading for one load: read a block, have the reader check it, and copy it to its targets."""

import collections
import concurrent.futures
import contextlib
import functools
import itertools
import math
import operator
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from ..errors import FastCkptError, LoadError
from ..format import tensors
from ..format.archive import Archive, RawTensor, RunningCrc, descriptor_start
from ..format.container import ALIGNMENT, contiguous_strides
from ..format.layout import PAGE, round_up
from ..stores import filesystems
from ..stores.base import Input, Storage, Store
from ..util.notices import warn_once
from ..util.torch_private import copy_all
from .reader import CheckedReader, Request, batches, bounds
from .resources import IoResources
from .staging import Slot
from .workers import Workers

# Readers that decode items this small at once spend their time handing the GIL to each other.
_SMALL_ITEM_BYTES = 256 << 10
_LOOK_AGAIN_S = 0.25
Later = list[Callable[[], Any]]  # what a reader leaves for the calling thread
Task = Callable[[Slot], Later]


class _Large(NamedTuple):
    """What the edges of an item that fills several blocks say."""

    raw: RawTensor | None  # None if it must be read whole
    request: Request
    crc: int | None = None  # of its values, if it has one
    head: bytes = b""  # all that comes before the values, if others may be recognized by it


class _OpenFile(NamedTuple):
    input: Input
    small: list[Request]
    large: list[Request]
    parsing: list[Future[_Large]]  # of the first few of those


class _Running(NamedTuple):
    future: Future[Later]
    slot: Slot
    file: _OpenFile


class _Copies:
    """Copies to CPU tensors happen on the reader. The others are CUDA calls, and so the caller's."""

    def __init__(self, is_host: Callable[[torch.Tensor], bool]) -> None:
        self._is_host = is_host
        self._host: tuple[list[torch.Tensor], list[torch.Tensor]] = ([], [])
        self._device: tuple[list[torch.Tensor], list[torch.Tensor]] = ([], [])

    def add(self, request: Request, source: torch.Tensor, box: tensors.Box | None = None) -> None:
        """`source` is the part of the item in `box`, or all of it."""
        for target, origin in request.targets:
            part = source
            if box or origin:
                corner = (0,) * source.dim()
                held = box or (corner, source.shape)
                shared = tensors.overlap(held, (origin or corner, target.shape))
                if not shared:
                    continue
                target, part = tensors.narrow(target, shared, origin), tensors.narrow(source, shared, held[0])
            self.pair(target, part)

    def pair(self, target: torch.Tensor, source: torch.Tensor) -> None:
        targets, sources = self._host if self._is_host(target) else self._device
        targets.append(target)
        sources.append(source)

    def run(self) -> Later:
        if self._host[0]:
            copy_all(*self._host)
        return [functools.partial(copy_all, *self._device)] if self._device[0] else []


class _Views:
    """Makes tensors of the containers in one block, with one call of torch for each."""

    def __init__(self, block: memoryview) -> None:
        self._block = block
        self._typed: dict[tuple[torch.dtype, int], torch.Tensor] = {}

    def tensor(self, raw: RawTensor, at: int) -> torch.Tensor:
        dtype, shape, (offset, nbytes, _) = raw
        if dtype.is_complex or not nbytes:
            return _typed(self._block[at + offset : at + offset + nbytes], dtype).view(shape)
        first, skew = divmod(at + offset, size := dtype.itemsize)  # stock's containers start at any byte
        if (typed := self._typed.get((dtype, skew))) is None:
            count = (len(self._block) - skew) // size
            typed = self._typed[dtype, skew] = torch.frombuffer(
                self._block, dtype=dtype, count=count, offset=skew
            )
        return typed.as_strided(shape, contiguous_strides(shape), first)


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
        self.nbytes = 0
        storage = store.storage()
        self._larger = resources.with_larger_blocks if storage is Storage.OBJECT else None
        resources = self._larger or resources
        self._resources, self._store = resources, store
        self.block_size, self.staging_limit = resources.block_size, resources.staging_limit
        self._direct = filesystems.prefers_direct(resources.config.backend, storage) and not shared
        self._workers = resources.workers(storage)
        self._span = resources.block_size - 2 * PAGE
        no_crcs = f"{store.path} was written without CRCs, so its values can't be checked"
        self._reader = CheckedReader(store, lambda _: warn_once(no_crcs))
        self._one_decoder = threading.Lock()
        self._opening = collections.deque[Future[_OpenFile]]()  # ahead of the file that is being read
        self._open = collections.deque[_OpenFile]()
        self._running = collections.deque[_Running]()
        self._hung = False
        # Reading a large item's edges takes two requests. One with another's length and shape is taken to be
        # like it, and read again if its own head or CRC then says otherwise.
        self._alike: dict[object, Future[_Large]] | None = {}
        self._unlike: list[Request] = []

    def run(self, *passes: Sequence[Request]) -> None:
        """Each pass ends before the next begins. If this raises, the targets hold old and new values."""
        try:
            for requests in passes:
                self.nbytes += sum(request.extent.length for request in requests)
                self._alike, self._unlike = {}, []
                self._read(requests)
                if self._unlike:
                    self._alike = None
                    self._read(self._unlike)
        except FastCkptError:
            raise
        except BaseException:
            self._resources.abandon()  # An interrupt may have come between taking a lock and noting it.
            raise
        finally:
            if self._larger:  # no save can use its blocks
                self._larger.release()

    def _read(self, requests: Sequence[Request]) -> None:
        targets = [target for request in requests for target, _ in request.targets]
        on_device = not all(map(self._resources.device.is_host, targets))
        blocks = self.nbytes // self._span + len(requests)
        ring = _Ring(self._resources, self._workers, blocks, pinned=on_device)
        with torch.no_grad():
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
            self._open.append(self._result(self._opening[0]))
            self._opening.popleft()
            yield self._open[-1]

    def _open_file(self, requests: list[Request]) -> _OpenFile:
        """Runs on a reader."""
        with self._reader.naming(requests[0]):
            file = self._store.open(requests[0].extent.file, uncached=self._direct)
        try:
            for request in requests:
                if request.extent.offset + request.extent.length > file.size:
                    with self._reader.naming(request):
                        file.check_holds(request.extent.offset, request.extent.length)
        except BaseException:
            file.close()
            raise
        opened = _OpenFile(file, [], [], [])
        for request in requests:
            (opened.large if request.extent.length > self._span else opened.small).append(request)
        self._parse_ahead(opened, done=0)
        return opened

    def _parse_ahead(self, file: _OpenFile, done: int) -> None:
        """Not all at once, which would leave the storage idle before the first block."""
        for request in file.large[len(file.parsing) : done + self._workers.threads.writers]:
            known = {} if self._alike is None else self._alike
            kind = (request.extent.length, request.shape, *{target.dtype for target, _ in request.targets})
            parsing = known.get(kind) or self._workers.submit(self._parse_large, file.input, request)
            file.parsing.append(parsing)
            known.setdefault(kind, parsing)

    def _drain(self, keep: int) -> None:
        while len(self._running) > keep:
            future, slot, file = self._running[0]
            while self._open[0] is not file:
                self._open.popleft().input.close()
            for step in self._result(future):
                step()
            self._running.popleft()
            slot.lock.release()

    def _result(self, future: Future[Any]) -> Any:
        try:
            return future.result(self._resources.config.timeout)
        except TimeoutError:
            self._hung = True
            self._resources.abandon()
            raise LoadError(f"no progress within the timeout reading {self._store.path}") from None

    def _stop(self) -> None:
        """No reader may still write to the targets when the caller tries another checkpoint."""
        self._settle([*(running.future for running in self._running), *self._opening])
        while self._opening:
            opening = self._opening.pop()
            if opening.done() and not opening.cancelled() and not opening.exception():
                self._open.append(opening.result())
        self._settle(future for file in self._open for future in file.parsing)
        while self._running and not self._hung:
            self._running.pop().slot.lock.release()
        while self._open and not self._hung:
            self._open.pop().input.close()

    def _settle(self, futures: Iterable[Future[Any]]) -> None:
        started = [future for future in futures if not future.cancel()]
        if not self._hung and concurrent.futures.wait(started, self._resources.config.timeout).not_done:
            self._hung = True
            self._resources.abandon()

    def _tasks(self, file: _OpenFile) -> Iterator[Task]:
        for batch in batches(file.small, self._span):
            yield functools.partial(self._read_batch, file.input, batch)
        for number, request in enumerate(file.large):
            large = self._result(file.parsing[number])
            self._parse_ahead(file, done=number + 1)
            if large.request is not request and not large.head:
                self._unlike.append(request)
            elif large.raw:
                yield from self._pieces(file.input, request, large.raw, large)
            else:
                yield lambda _, request=request: [functools.partial(self._read_whole, file.input, request)]  # type: ignore[misc]

    def _read_batch(self, file: Input, batch: list[Request], slot: Slot) -> Later:
        start, end = bounds(batch)
        with self._reader.naming(batch[0]):
            block = file.read_block(slot.memory, start, end - start)
        return self._hand_out(batch, block, start)

    def _read_whole(self, file: Input, request: Request) -> None:
        with self._reader.naming(request):
            content = file.read(request.extent.offset, request.extent.length)
        for step in self._hand_out([request], content, request.extent.offset):
            step()

    def _hand_out(self, batch: list[Request], block: memoryview, start: int) -> Later:
        """Check the items in `block`, and copy them. What `deliver` gets may be a view of `block`."""
        copies, later, views = _Copies(self._resources.device.is_host), Later(), _Views(block)
        are_small = len(block) < len(batch) * _SMALL_ITEM_BYTES
        item: Any
        with self._one_decoder if are_small else contextlib.nullcontext():
            for request, item, parsed in self._reader.check_batch(batch, block, start):
                if type(parsed) is RawTensor:
                    copies.add(request, item := views.tensor(parsed, request.extent.offset - start))
                elif isinstance(parsed, Archive) and request.shape is not None:
                    with self._reader.naming(request):
                        item = parsed.load_unusual(request.shape)
                    copies.add(request, item)
                if request.deliver:
                    later.append(functools.partial(request.deliver, item))
        return copies.run() + later

    def _parse_large(self, file: Input, request: Request) -> _Large:
        if request.shape is None:
            return _Large(None, request)
        with self._reader.naming(request):
            archive, raw = self._reader.parse_edges(file, request)
        if not (raw and raw.data.nbytes):
            return _Large(None, request)
        if not archive.has_crcs:
            return _Large(raw, request)
        return _Large(
            raw, request, raw.data.crc, archive.start(raw.data.offset) if raw.data.offset <= PAGE else b""
        )

    def _pieces(self, file: Input, request: Request, raw: RawTensor, large: _Large) -> Iterator[Task]:
        """A large tensor's CRC covers all of it, so all is read even if a part is wanted."""
        given, deliver, total = request, request.deliver, raw.data.nbytes
        is_guess, is_like = large.request is not request, True
        crc = RunningCrc(total, None if is_guess else large.crc)
        step = round_up(-(-total // -(-total // (self._span - 2 * PAGE))), ALIGNMENT)
        if deliver:
            whole = torch.empty(raw.shape, dtype=raw.dtype, device="cpu")
            request = Request(request.key, request.extent, request.shape, [*request.targets, (whole, None)])

        # The usual case needs no boxes, each of whose calls would cost a reader the GIL.
        same = all(not origin and t.shape == raw.shape and t.is_contiguous() for t, origin in request.targets)
        flat = [target.view(-1) for target, _ in request.targets if same]

        def conclude(start: int, nbytes: int, before: bytes, after: bytes) -> None:
            nonlocal is_like
            is_like &= bool(start) or before == large.head
            if start + nbytes < total:
                return
            if is_guess and not (is_like and after == descriptor_start(crc.value)):
                return self._unlike.append(given)
            if deliver:
                deliver(whole)

        def read(start: int, slot: Slot) -> Later:
            nbytes, size = min(step, total - start), raw.dtype.itemsize
            before = len(large.head) if is_guess and not start else 0
            after = len(descriptor_start(0)) if is_guess and start + nbytes == total else 0
            with self._reader.naming(request):
                offset = request.extent.offset + raw.data.offset + start - before
                block = file.read_block(slot.memory, offset, before + nbytes + after)
                crc.add(start, content := block[before : before + nbytes])
            edges = bytes(block[:before]), bytes(block[before + nbytes :])
            copies = _Copies(self._resources.device.is_host)
            values, first = _typed(content, raw.dtype), start // size
            if flat:
                for target in flat:
                    copies.pair(target[first : first + len(values)], values)
            else:
                boxes = list(tensors.boxes(raw.shape, first, first + len(values)))
                runs = values.split([math.prod(sizes) for _, sizes in boxes])
                for run, box in zip(runs, boxes, strict=True):
                    copies.add(request, run.view(box[1]), box)
            return [*copies.run(), functools.partial(conclude, start, nbytes, *edges)]

        for start in range(0, total, step):
            yield functools.partial(read, start)


def _typed(content: memoryview, dtype: torch.dtype) -> torch.Tensor:
    if not len(content):
        return torch.empty(0, dtype=dtype, device="cpu")
    # Stock's containers start at any byte, and complex kernels may assume alignment.
    return torch.frombuffer(bytearray(content) if dtype.is_complex else content, dtype=dtype)
