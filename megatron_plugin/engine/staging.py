"""Reusable page-aligned host memory, in slots of one block each."""

import collections
import contextlib
import ctypes
import mmap
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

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
        self.is_fresh = True  # whether its pages may still have to be faulted in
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
        if self.is_fresh and self.lock.acquire(blocking=False):
            ctypes.memset(self.address, 0, len(self.memory))
            self.is_fresh = False
            self.lock.release()


class _Pinned(NamedTuple):
    memory: mmap.mmap  # It is held here, so that it is unpinned before it is unmapped.
    unpin: Callable[[], object]
    thread: threading.Thread


_to_unpin = collections.deque[_Pinned]()


def _let_go(pinned: _Pinned) -> None:
    """Runs on whichever thread drops a slab last, which may be a writer."""
    _to_unpin.append(pinned)
    unpin_released()


def unpin_released() -> None:
    """Unpin the unused memory that this thread has pinned, as no other thread may make CUDA calls."""
    for pinned in list(_to_unpin):
        if pinned.thread is threading.current_thread():
            _to_unpin.remove(pinned)
            pinned.unpin()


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
                pinned = _Pinned(self.memory, unpin, threading.current_thread())
                weakref.finalize(self, _let_go, pinned).atexit = False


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
            unpin_released()
            for slab in self._slabs:
                slab.pin(pin_for)
        return self._slots[:count]
