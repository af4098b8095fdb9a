"""Threads that each own a few blocks, for whatever streams a checkpoint through fixed memory."""

import collections
import concurrent.futures
import contextlib
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from ..config import FastCkptConfig
from ..engine.resources import IoResources
from ..errors import LoadError, SaveError
from ..format.layout import PAGE
from ..stores import filesystems
from ..stores.base import Input, Output, Storage, Store, Target
from ..util.threads import fulfil

R = TypeVar("R")

BLOCK_BYTES = 4 << 20
# An item may exceed a block by a little, as one does whose values fill the block, and still take one read.
MAX_WHOLE_BYTES = BLOCK_BYTES + (256 << 10)
_THREADS = 8  # each of which may have a block in a bucket's client too
_MAX_IDLE_FILES = 64
_LOOK_AGAIN_S = 0.1


class BlockThreads:
    """A task gets `blocks` page-aligned buffers, which are its own while it runs."""

    def __init__(self, *stores: Store, blocks: int = 1, **settings: object) -> None:
        self.config = FastCkptConfig(
            writers=_THREADS, intra_op_parallelism=1, staging_limit="auto", **settings
        )
        self.stopping = threading.Event()
        resources = IoResources(self.config, MAX_WHOLE_BYTES + 4 * PAGE)
        slots = resources.pool.first(_THREADS * blocks)
        # A stack, so that a small job touches few pages.
        self._free = [[slot.memory for slot in slots[start::_THREADS]] for start in range(_THREADS)]
        self._workers, self._ahead = resources.workers(Storage.LOCAL), 4 * _THREADS
        self._where = " and ".join(store.path for store in stores)
        self._running: collections.deque[concurrent.futures.Future] = collections.deque()
        self._files: list[OpenFiles] = []

    def __enter__(self) -> "BlockThreads":
        return self

    def __exit__(self, *error: object) -> None:
        """After it no task reads or writes any more, unless storage hangs."""
        self.stopping.set()
        del self._workers  # Its threads end now, whatever still refers to this object.
        started = [future for future in self._running if not future.cancel()]
        if not concurrent.futures.wait(started, min(self.config.timeout, 30)).not_done:
            for files in self._files:
                files.close()

    def files(self, store: Store) -> "OpenFiles":
        self._files.append(OpenFiles(store, filesystems.prefers_direct(self.config.backend, store.storage())))
        return self._files[-1]

    def map(self, task: Callable[..., R], jobs: Iterable[object]) -> Iterator[R]:
        """`task(job, *buffers)` for each job. They start in order, and the results come in order."""
        for job in jobs:
            self._running.append(self._workers.submit(self._run, task, job))
            if len(self._running) >= self._ahead:
                yield self._oldest()
        while self._running:
            yield self._oldest()

    def _run(self, task: Callable[..., R], job: object) -> R:
        buffers = self._free.pop()
        try:
            return task(job, *buffers)
        finally:
            self._free.append(buffers)

    def _oldest(self) -> Any:
        if not concurrent.futures.wait([self._running[0]], self.config.timeout).done:
            raise LoadError(
                f"no progress for {self.config.timeout:g} s (the timeout setting) in {self._where}"
            )
        return self._running.popleft().result()


class OpenFiles:
    """A checkpoint may have more files than a process can keep open."""

    def __init__(self, store: Store, uncached: bool) -> None:
        self._store, self._uncached = store, uncached
        self._open: dict[str, Input] = {}  # the last used comes last
        self._users = collections.Counter[str]()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def use(self, name: str) -> Iterator[Input]:
        with self._lock:
            self._users[name] += 1
            if file := self._open.pop(name, None):
                self._open[name] = file
        try:
            yield file or self._add(name, self._store.open(name, uncached=self._uncached))
        finally:
            with self._lock:
                self._users[name] -= 1
                if len(self._open) > _MAX_IDLE_FILES:
                    idle = next((other for other in self._open if not self._users[other]), None)
                    if idle is not None:
                        self._open.pop(idle).close()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def _add(self, name: str, file: Input) -> Input:
        with self._lock:
            kept = self._open.setdefault(name, file)
        if kept is not file:
            file.close()
        return kept


class Once(Generic[R]):
    """The first thread that needs a key's value makes it. The others wait for that, or get its error."""

    def __init__(self) -> None:
        self._made: dict[Hashable, concurrent.futures.Future[R]] = {}

    def get(self, key: Hashable, make: Callable[[], R]) -> R:
        if (future := self._made.setdefault(key, own := concurrent.futures.Future[R]())) is own:
            fulfil(own, make, ())
        return future.result()

    def forget(self, key: Hashable) -> None:
        self._made.pop(key, None)


class BlockOutput:
    """A new file whose blocks the threads must have been given in order. The last block makes it durable."""

    def __init__(self, store: Store, name: str, size: int, target: Target, stopping: threading.Event) -> None:
        self.store, self.name, self.size, self.target = store, name, size, target
        self.output: Output | None = None
        self.is_finished = False
        self._stopping, self._changed, self._written = stopping, threading.Condition(), 0

    def write(self, content: bytes | memoryview, offset: int) -> None:
        with self._changed:
            while self.target.in_order and self._written != offset and not self._stopping.is_set():
                self._changed.wait(_LOOK_AGAIN_S)
            if self._stopping.is_set():
                raise SaveError("the export was cancelled")
            self.output = self.output or self.store.create(self.name, self.size, self.target)
        self.output.write(content, offset)
        with self._changed:
            self._written += len(content)
            is_last = self._written == self.size
            self._changed.notify_all()
        if is_last:
            self.output.finish()
            self.is_finished = True
