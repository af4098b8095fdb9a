"""One rank's image of its state, as sealed blocks that several stores can read."""

import collections
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import torch

from ..format.layout import Block, Layout
from ..stores.base import Target
from ..util.torch_private import copy_all
from .blocks import Copier, Sealer
from .device import Device
from .resources import IoResources
from .staging import Slot

# Less fresh memory than this is not worth sparing.
_LEAST_SPARED_BYTES = 64 << 20
# With more, making a block's views for two slots, and sealing it beside the copy, cost more than its pages.
_MOST_SHARDS_PER_BLOCK = 16
# Each copy empties the CPU's caches, after which Python takes four times as long over the next block.
_BATCH_BYTES = 64 << 20


class SharedBlock:
    """A block in its slot, which is refilled when the last of its readers has called `release`."""

    def __init__(self, block: Block, slot: Slot, readers: int, seal: Callable[[Block, Slot], None]) -> None:
        self.block = block
        self._slot, self._readers = slot, readers
        self._seal: Callable[[Block, Slot], None] | None = seal
        self._sealing, self._counting = threading.Lock(), threading.Lock()

    def content(self) -> memoryview:
        """The finished bytes. The first reader to ask does the work, so each must ask in order."""
        with self._sealing:
            if self._seal:
                self._seal(self.block, self._slot)
                self._seal = None
        return self._slot.memory[: self.block.length]

    def release(self) -> None:
        with self._counting:
            self._readers -= 1
            if not self._readers:
                self._slot.lock.release()


class Reader(Protocol):
    def take(self, shared: SharedBlock) -> None:
        """Gets every block in order, and must release each, also after a failure."""

    def fail(self, error: BaseException) -> None: ...


class _Copy(NamedTuple):
    block: Block
    slot: Slot
    wait_until_landed: Callable[[], None]


class _Batch:
    """Several blocks' copies, made in one call."""

    def __init__(self, device: Device) -> None:
        self.nbytes, self._device = 0, device
        self._pairs: tuple[list[torch.Tensor], list[torch.Tensor]] = ([], [])
        self.has_started = False
        self._waits: list[Callable[[], None]] = []

    def add(self, nbytes: int, targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        self._pairs[0].extend(targets)
        self._pairs[1].extend(sources)
        self.nbytes += nbytes

    def start(self) -> None:
        if not self.has_started:
            self._waits.append(self._device.copy(*self._pairs))
            self.has_started, self._pairs = True, ([], [])

    def wait_until_landed(self) -> None:
        self.start()
        while self._waits:
            self._waits[0]()
            self._waits.pop()


class Snapshot:
    """Streams `sources`, one tensor per frame of `layout`, through `slots`. The calling thread copies.

    Add the readers, then call `advance` until `complete`. The sources may change once `tensors_are_free`.
    """

    # Device copies that run ahead of the one that is being waited for.
    _copies_ahead = 4
    _batch_bytes = 0
    _beside_training = False

    def __init__(
        self, resources: IoResources, layout: Layout, sources: Sequence[torch.Tensor], slots: list[Slot]
    ) -> None:
        self.layout = layout
        self.wait_s = self.stage_s = 0.0
        self.moved_at = time.monotonic()
        self._resources, self._slots = resources, slots
        self._pool = resources.pool  # keeps the slots pinned
        self._copier: Copier | None = Copier(layout, sources)
        self._sealer = Sealer(layout, beside_training=self._beside_training)
        self._readers: list[Reader] = []
        self._readers_lock = threading.Lock()
        self._next, self._batch = 0, _Batch(resources.device)
        self._copying: collections.deque[_Copy] = collections.deque()

    @property
    def complete(self) -> bool:
        """Whether the readers have been given every block."""
        return self._next == len(self.layout.blocks) and not self._copying

    @property
    def tensors_are_free(self) -> bool:
        return self.complete

    @property
    def crcs(self) -> list[int]:
        """Each payload's CRC-32, once a reader has read all blocks."""
        return self._sealer.crcs

    @property
    def writers_moved_at(self) -> float:
        """When any writer that shares its slots last ended a task."""
        return self._resources.last_progress

    def add_reader(self, reader: Reader) -> None:
        self._readers.append(reader)

    def drop_reader(self, reader: Reader) -> None:
        """The others go on. Without any, the snapshot stops."""
        with self._readers_lock:
            self._readers = [other for other in self._readers if other is not reader]
        if not self._readers:
            self._sealer.cancel()

    @torch.no_grad()
    def advance(self, seconds: float) -> None:
        """Fill blocks for about `seconds` at most. A failure goes to the readers."""
        try:
            self._fill_until(time.monotonic() + seconds)
        except BaseException as error:
            # A slot may have stayed locked, or copies may still land in it.
            self._resources.release()
            self._fail(error)
            if not isinstance(error, Exception):
                raise

    def close_if_unread(self) -> None:
        """Give back the slots and the sources. For the calling thread, as it waits for the device."""
        if self._readers:
            return
        while self._copying:
            copy = self._copying.popleft()
            try:
                copy.wait_until_landed()
            except RuntimeError:  # a dead device copies nothing more
                pass
            finally:
                copy.slot.lock.release()
        self._copier, self._slots = None, []

    def _fill_until(self, deadline: float) -> None:
        blocks = self.layout.blocks
        while self._next < len(blocks) and self._readers:
            block, slot = blocks[self._next], self._next_slot()
            if not slot.lock.acquire(blocking=False) and not self._wait_for(slot, deadline):
                return
            self._next += 1
            self._fill(block, slot)
            slot.is_fresh = False
            self.moved_at = time.monotonic()
            if self.moved_at > deadline and self._next < len(blocks):
                return
        if self._readers:
            self._hand_over(keep=0)
            self._end_filling()
            if self.tensors_are_free:
                self._copier = None

    def _next_slot(self) -> Slot:
        """A block always gets the same slot, which keeps its views."""
        return self._slots[self._next % len(self._slots)]

    def _end_filling(self) -> None:
        self._slots = []

    def _wait_for(self, slot: Slot, deadline: float) -> bool:
        self._hand_over(keep=0)  # the slot may be one of these
        return slot.lock.acquire(timeout=max(0.0, deadline - time.monotonic()))

    def _fill(self, block: Block, slot: Slot) -> None:
        assert self._copier
        started = time.monotonic()
        if self._batch.has_started:
            self._batch = _Batch(self._resources.device)
        self._batch.add(block.used, *self._copier.pairs(block, slot))
        if self._batch.nbytes >= self._batch_bytes:
            self._batch.start()
        self._copying.append(_Copy(block, slot, self._batch.wait_until_landed))
        self.stage_s += time.monotonic() - started
        self._hand_over(keep=self._copies_ahead)

    def _hand_over(self, keep: int) -> None:
        """Give the oldest blocks to the readers, each only after its copies have landed."""
        started = time.monotonic()
        landing = list(itertools.islice(self._copying, max(0, len(self._copying) - keep)))
        for copy in landing:
            copy.wait_until_landed()
        if landing:
            self.stage_s += time.monotonic() - started
        for copy in landing:
            self._copying.popleft()
            self._share(copy.block, copy.slot)

    def _share(self, block: Block, slot: Slot) -> None:
        readers = self._readers
        if not readers:
            slot.lock.release()
        shared = SharedBlock(block, slot, len(readers), self._seal)
        for reader in readers:
            reader.take(shared)

    def _seal(self, block: Block, slot: Slot) -> None:
        """Runs on a reader's thread."""
        self._sealer.seal(block, slot.memory)

    def _fail(self, error: BaseException) -> None:
        for reader in self._readers:
            reader.fail(error)


class HostSnapshot(Snapshot):
    """For plain CPU tensors, which the readers' threads copy, several at once."""

    def __init__(
        self,
        resources: IoResources,
        layout: Layout,
        sources: Sequence[torch.Tensor],
        slots: list[Slot],
        threads: int,
    ) -> None:
        super().__init__(resources, layout, sources, slots)
        self._threads, self._uncopied = threads, len(layout.blocks)
        self._counting = threading.Lock()

    @property
    def tensors_are_free(self) -> bool:
        return not self._uncopied

    def _fill(self, block: Block, slot: Slot) -> None:
        self._share(block, slot)

    def _seal(self, block: Block, slot: Slot) -> None:
        started = time.monotonic()
        try:
            assert self._copier
            copy_all(*self._copier.pairs(block, slot))
        except BaseException as error:
            self._fail(error)
            raise
        with self._counting:
            self.stage_s += (time.monotonic() - started) / self._threads
            self._uncopied -= 1
            if not self._uncopied:
                self._copier = None
        super()._seal(block, slot)


class FullSnapshot(Snapshot):
    """Has a slot for every block, as far as `staging_limit` allows, so that training can go on.

    It waits for slots that an earlier save still has, unless it finds room beside those in `avoiding`.

    Fresh pages can cost more than a fast disk. So if its memory was not prepared, writing starts at once,
    and a block takes a slot that is written already, if there is one, rather than a fresh one.
    """

    _beside_training = True

    def __init__(
        self,
        resources: IoResources,
        layout: Layout,
        sources: Sequence[torch.Tensor],
        target: Target,
        avoiding: Iterable[range] = (),
    ) -> None:
        resources.allow_parts(layout, target)
        count, pinned = len(layout.blocks), not all(map(resources.device.is_host, sources))
        start = _first_gap(avoiding, count)
        fits = start and (start + count) * resources.block_size <= resources.staging_limit
        slots = resources.slots(start + count, pinned=pinned)[start:] if fits else []
        if len(slots) < count:
            start, slots = 0, resources.slots(count, pinned=pinned)
        self.slot_numbers = range(start, start + len(slots))
        resources.device.synchronize()
        super().__init__(resources, layout, sources, slots)
        # Any other write takes CPUs and fresh pages of its own, and pinning has faulted the slots in.
        may_spare = target.backend == "direct" and not pinned and len(slots) == count
        self._spares_pages = (
            may_spare
            and len(layout.frames) <= _MOST_SHARDS_PER_BLOCK * count
            and sum(slot.is_fresh for slot in slots) * resources.block_size >= _LEAST_SPARED_BYTES
        )
        self._filled: collections.deque[Slot] = collections.deque()  # The oldest comes first.
        if self._spares_pages:
            self._copies_ahead = 0
        elif len(slots) == count:
            # Readers would compete with the copy for CPUs and memory, and so lengthen the stall.
            self._copies_ahead, self._batch_bytes = len(slots), _BATCH_BYTES

    def _next_slot(self) -> Slot:
        own = super()._next_slot()
        return self._filled[0] if own.is_fresh and self._filled and not self._filled[0].lock.locked() else own

    def _fill(self, block: Block, slot: Slot) -> None:
        super()._fill(block, slot)
        if self._spares_pages:
            if self._filled and slot is self._filled[0]:
                self._filled.popleft()
            self._filled.append(slot)

    def _end_filling(self) -> None:
        if self._filled and self._resources.config.keep_staging:
            self._resources.touch_in_background(self._slots)  # The next save will need them all.
        self._filled.clear()
        super()._end_filling()

    def _wait_for(self, slot: Slot, deadline: float) -> bool:
        if len(self._slots) < len(self.layout.blocks):
            self._hand_over(keep=0)
        started = time.monotonic()
        acquired = slot.lock.acquire(timeout=max(0.0, deadline - started))
        if self._next < len(self._slots):  # an earlier save has it
            self.wait_s += time.monotonic() - started
        return acquired


def _first_gap(taken: Iterable[range], count: int) -> int:
    start = 0
    for numbers in sorted(taken, key=lambda numbers: numbers.start):
        if numbers.start < start + count:
            start = max(start, numbers.stop)
    return start


def streaming_snapshot(
    resources: IoResources,
    layout: Layout,
    sources: Sequence[torch.Tensor],
    target: Target,
    *,
    is_staged: bool = False,
) -> Snapshot:
    """For a caller that waits for the write, and so needs only the few slots that keep the writers busy.

    `is_staged` says that host tensors are finished copies, for which no device has to be waited for.
    """
    on_device = not all(map(resources.device.is_host, sources))
    if on_device or not is_staged:
        resources.device.synchronize()
    workers, for_parts = resources.workers(target.storage), resources.allow_parts(layout, target)
    slots = resources.ring(workers, len(layout.blocks), pinned=on_device, at_least=for_parts)
    if on_device or not set(map(type, sources)) <= {torch.Tensor, torch.nn.Parameter}:
        return Snapshot(resources, layout, sources, slots)
    return HostSnapshot(resources, layout, sources, slots, workers.threads.writers)
