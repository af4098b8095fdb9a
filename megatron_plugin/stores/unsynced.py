"""Files that are finished once they can be read, as those of `torch.save` are, and the faster way to that."""

import contextlib
import functools
import math
import mmap
import os
import time
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor

from ..format.layout import PAGE
from ..util.threads import within
from . import files
from .base import Target
from .posix import PosixStore

_SMALLEST_SAMPLE_BYTES = 64 << 20
_PROBE_BLOCKS, _PROBE_BLOCK_BYTES = 8, 4 << 20
# Until it is measured, the page cache is taken to be about as fast as `torch.save` gets at best.
_ASSUMED_CACHED = 1 / 1.3e9


class Pace:
    """Learns from a job's saves whether its storage takes bytes faster than its page cache does.

    The page cache takes a file on one thread, and into memory that must first be found and faulted in.
    """

    def __init__(self) -> None:
        self._cached = _ASSUMED_CACHED  # in seconds per byte
        self._direct: float | None = None
        self._has_used_direct = False

    def prefers_direct(self, store: PosixStore, nbytes: int) -> bool:
        """For a file of this size in `store`."""
        if nbytes >= _SMALLEST_SAMPLE_BYTES and self._direct is None:
            self._direct = math.inf
            with contextlib.suppress(OSError):  # The save itself will say what is wrong.
                if store.target("auto").backend == "direct":
                    self._direct = within(store.timeout, store.path, lambda: _probe(store.path))
        return self._direct is not None and self._direct < self._cached

    def note(self, nbytes: int, write_s: float, sync_s: float, *, was_direct: bool) -> None:
        if nbytes < _SMALLEST_SAMPLE_BYTES:
            return
        if was_direct:
            self._direct, self._has_used_direct = write_s / nbytes, True
            return
        self._cached = write_s / nbytes
        if not self._has_used_direct:  # The flush shows what storage can do, without a risk to training.
            self._direct = sync_s / nbytes


class UnsyncedStore(PosixStore):
    """Whoever uses it makes the files durable later."""

    def __init__(self, path: str, timeout: float | None, *, prefers_direct: bool) -> None:
        super().__init__(path, timeout)
        self._prefers_direct = prefers_direct

    def make(self) -> Hashable:
        return super().make(), self._prefers_direct

    def target(self, backend: str) -> Target:
        return super().target("buffered" if backend == "auto" and not self._prefers_direct else backend)

    def create(self, name: str, size: int, target: Target) -> files.NewFile:
        is_direct = target.backend == "direct"
        return files.NewFile(self.path_of(name), direct=is_direct, reserve=size, durable=False)

    def write(self, name: str, content: bytes) -> None:
        """After a kill, though not after a power loss, the file has its old content or the new."""
        self._bounded(name, lambda path: files.replace_unsynced(path, content))


def _probe(directory: str) -> float:
    """Return the seconds per byte of a few direct writes."""
    path, block = files.temporary_name(os.path.join(directory, "probe")), mmap.mmap(-1, _PROBE_BLOCK_BYTES)
    block.write(os.urandom(PAGE) * (len(block) // PAGE))  # Storage may treat zeros specially.
    offsets = range(0, _PROBE_BLOCKS * len(block), len(block))
    file = files.NewFile(path, direct=True, reserve=offsets.stop, durable=False)
    try:
        with ThreadPoolExecutor(_PROBE_BLOCKS // 2) as threads:
            started = time.monotonic()
            list(threads.map(functools.partial(file.write, memoryview(block)), offsets))
            return (time.monotonic() - started) / offsets.stop
    finally:
        file.abandon()
        files.remove(path)
