"""Reusable page-aligned host memory, in slots of one block each."""

import contextlib
import ctypes
import mmap
import threading
import weakref

import torch

from ..format.container import contiguous_strides
from ..format.layout import PAGE, Block, round_up
from .device import Device

_SLAB_BYTES = 256 << 20
_MIN_PAGES = 4  # a head, a tail and a cut must fit


def usable_block_size(block_size: int) -> int:
    return max(block_size // PAGE, _MIN_PAGES) * PAGE


class Slot:
    """One block's memory. Whoever holds `lock` owns the content, and a writer releases it."""

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self.lock = threading.Lock()
        # Making a view costs more than copying a small shard, so a block's views are kept with its plan.
        self.views: weakref.WeakKeyDictionary[Block, list[torch.Tensor]] = weakref.WeakKeyDictionary()
        self._typed: dict[torch.dtype, torch.Tensor] = {}

    def view(self, dtype: torch.dtype, shape: tuple[int, ...], at: int) -> torch.Tensor:
        """A contiguous tensor at byte `at`, which is a multiple of the element size."""
        if dtype not in self._typed:
            with torch.inference_mode(False):  # later saves must be able to write to it
                self._typed[dtype] = torch.frombuffer(self.memory, dtype=dtype)
        return self._typed[dtype].as_strided(shape, contiguous_strides(shape), at // dtype.itemsize)

    def touch(self) -> None:
        """Fault the pages in now, so that a save need not."""
        if self.lock.acquire(blocking=False):
            ctypes.memset(self.address, 0, len(self.memory))
            self.lock.release()


class _Slab:
    def __init__(self, nbytes: int) -> None:
        self.memory = mmap.mmap(-1, round_up(nbytes), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        # A fork would make these pages copy-on-write under a running O_DIRECT write.
        self.memory.madvise(mmap.MADV_DONTFORK)
        with contextlib.suppress(OSError):
            self.memory.madvise(mmap.MADV_HUGEPAGE)
        self._pin_tried = False

    def pin(self, device: Device) -> None:
        if not self._pin_tried:
            self._pin_tried = True
            address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))
            if unpin := device.pin(address, len(self.memory)):
                # The callback holds the mapping, so that it is unpinned before it is unmapped.
                finalizer = weakref.finalize(self, lambda _: unpin(), self.memory)
                finalizer.atexit = False


class Pool:
    """Grows on demand. Its memory goes back to the system once the pool and its last save are gone."""

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self._slots: list[Slot] = []
        self._slabs: list[_Slab] = []

    def __len__(self) -> int:
        return len(self._slots)

    def first(self, count: int, *, pin_for: Device | None = None) -> list[Slot]:
        size = self.block_size
        while len(self._slots) < count:
            slots = min(count - len(self._slots), max(1, _SLAB_BYTES // size))
            self._slabs.append(slab := _Slab(slots * size))
            self._slots += [Slot(memoryview(slab.memory)[i * size : (i + 1) * size]) for i in range(slots)]
        if pin_for:
            for slab in self._slabs:
                slab.pin(pin_for)
        return self._slots[:count]
