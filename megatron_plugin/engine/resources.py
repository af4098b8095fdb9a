"""What is kept from save to save: the threads, the blocks, and what is known of each filesystem."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from ..config import FastCkptConfig
from ..format.container import Frame
from ..format.layout import Layout, lay_out, total_length
from ..stores.base import Storage, Store, Target
from ..util.notices import warn_once
from . import budget
from .device import Device
from .staging import Pool, Slot, usable_block_size
from .workers import Workers

T = TypeVar("T")

_RING_BYTES = 128 << 20
_REQUEST_BYTES = 8 << 20
# For the buffers that a bucket's client has of its own, with its usual 16 connections.
_CLIENT_BYTES = 16 << 20
_all_resources: weakref.WeakSet["IoResources"] = weakref.WeakSet()
_parents_pools: list[Pool] = []


class _OneAtATime:
    """A lock that can be reset, because an interrupt can come between taking a lock and releasing it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()  # A signal handler may save while its thread is in here.

    def run(self, action: Callable[[], T]) -> T:
        while not (lock := self._lock).acquire(timeout=0.25):
            continue
        try:
            return action()
        finally:
            lock.release()


# Starting workers changes torch's thread count for the whole process, and then puts it back.
_starting_workers = _OneAtATime()


class IoResources:
    """Several threads may load and save with it at once."""

    def __init__(self, config: FastCkptConfig, block_size: int | None = None) -> None:
        self.config = config
        self.device = Device()
        self.block_size = usable_block_size(block_size or config.block_size)
        self._max_slots = max(1, budget.staging_limit(config) // self.block_size)
        self._set_aside = self._slots_for_client = 0
        self._targets: dict[Hashable, Target] = {}
        self._workers: dict[Storage, Workers] = {}
        self.pool = Pool(self.block_size)
        self._growing = _OneAtATime()
        _all_resources.add(self)

    @property
    def staging_limit(self) -> int:
        return self._max_slots * self.block_size

    @property
    def last_progress(self) -> float:
        return max((workers.last_progress for workers in list(self._workers.values())), default=0.0)

    @functools.cached_property
    def with_larger_blocks(self) -> "IoResources | None":
        """For a load from a bucket, where each block costs a request. None if it would leave too few."""
        fits = self.block_size < _REQUEST_BYTES and self.staging_limit >= _RING_BYTES + _CLIENT_BYTES
        return IoResources(self.config, min(2 * self.block_size, _REQUEST_BYTES)) if fits else None

    def set_aside(self, nbytes: int) -> None:
        """Memory of this node that a RAM disk will take."""
        self._set_aside = nbytes
        self._max_slots = max(1, budget.staging_limit(self.config, nbytes) // self.block_size)

    def target(self, store: Store) -> Target:
        """Create the store's directory if need be, and say how to write there. Probes once per filesystem."""
        filesystem = store.make()
        if filesystem not in self._targets:
            target = store.target(self.config.backend)
            if target.storage is Storage.OBJECT:
                self._slots_for_client = -(-_CLIENT_BYTES // self.block_size)
                target = target._replace(requests=self.workers(target.storage).threads.writers)
            self._targets.setdefault(filesystem, target)
        return self._targets[filesystem]

    def workers(self, storage: Storage) -> Workers:
        def start() -> Workers:
            if storage not in (known := self._workers):
                known[storage] = Workers(budget.threads(self.config, storage))
            return known[storage]

        return self._workers.get(storage) or _starting_workers.run(start)

    def lay_out(self, frames: Sequence[Frame], target: Target) -> Layout:
        writers = self.workers(target.storage).threads.writers
        files = budget.file_count(self.config, target, writers, total_length(frames))
        return lay_out(frames, files, self.block_size)

    def allow_parts(self, layout: Layout, target: Target) -> int:
        """How many slots a store that gathers parts must have, or it would wait for ever."""
        parts = [min(size, target.part_size(size)) for size in layout.file_sizes]
        # A block is at least half full, but for a file's last. The files take turns.
        each = 2 * -(-max(parts, default=0) // self.block_size)
        needed = min(len(layout.blocks), len(parts) * (each + 2)) if each else 0
        if needed and needed + self._slots_for_client > self._max_slots:
            self._max_slots = needed + self._slots_for_client
            warn_once(
                f"staging_limit is too low for a bucket's parts, so {self.staging_limit >> 20} MiB are used"
            )
        return needed

    def ring(self, workers: Workers, blocks: int, *, pinned: bool, at_least: int = 0) -> list[Slot]:
        """The few slots that a sync save or a load cycles through."""
        writers = workers.threads.writers
        wanted = min(2 * writers, max(2, _RING_BYTES // self.block_size))
        return self.slots(min(blocks, max(wanted, at_least, self.config.writers or 0)), pinned=pinned)

    def slots(self, count: int, *, pinned: bool) -> list[Slot]:
        """`count` slots, or as many as `staging_limit` allows."""
        self._raise_automatic_limit(count * self.block_size)
        allowed = max(1, self._max_slots - self._slots_for_client)
        device = self.device if pinned else None
        return self._growing.run(lambda: self.pool.first(min(count, allowed), pin_for=device))

    def reserve(self, nbytes: int, *, pinned: bool) -> None:
        """Get a snapshot's memory ready in the background: fresh pages cost several times a copy."""
        self._raise_automatic_limit(nbytes)
        # Where the save will go is not known yet, so room is left for a bucket's client.
        had, nbytes = len(self.pool), min(nbytes, max(1, self.staging_limit - _CLIENT_BYTES))
        fresh = self.slots(-(-nbytes // self.block_size), pinned=pinned)[had:]
        if not pinned:  # pinning has faulted them in already
            self.touch_in_background(fresh)

    def touch_in_background(self, slots: Sequence[Slot]) -> None:
        toucher = _starting_workers.run(lambda: Workers(budget.Threads(1, 1)))
        for slot in slots:
            toucher.submit(slot.touch)

    def share_node(self, before: int, now: int) -> None:
        """Correct the automatic budgets, which were for `before` ranks on this node."""
        if self.config.staging_limit is None:
            self._max_slots = max(1, self._max_slots * before // now)
            if len(self.pool) > self._max_slots:
                self.release()
        self._workers = {
            storage: workers
            for storage, workers in list(self._workers.items())
            if workers.threads == budget.threads(self.config, storage)
        }

    def release(self) -> None:
        """Let go of the blocks. A save in flight keeps its own until it ends."""
        self.pool = Pool(self.block_size)

    def abandon(self) -> None:
        """Start afresh after a hang or an interrupt, which may have left a thread, a slot or a lock taken."""
        self._growing.reset()
        _starting_workers.reset()
        self._workers = {}
        self.release()

    def _raise_automatic_limit(self, wanted: int) -> None:
        """More memory may be free by now."""
        if wanted + _CLIENT_BYTES > self.staging_limit and self.config.staging_limit is None:
            self._max_slots = max(
                self._max_slots, budget.staging_limit(self.config, self._set_aside) // self.block_size
            )


@functools.lru_cache(maxsize=1)
def shared_resources(config: FastCkptConfig) -> IoResources:
    """For writers and readers that live for one checkpoint, but should not pay for fresh pages each time."""
    return IoResources(config)


def all_resources() -> list[IoResources]:
    return list(_all_resources)


def _after_fork() -> None:
    # The child has neither the threads nor the slabs, and must not unmap what takes the slabs' place.
    for resources in _all_resources:
        _parents_pools.append(resources.pool)
        resources.abandon()


os.register_at_fork(after_in_child=_after_fork)
