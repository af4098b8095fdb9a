"""Reads runs of the elements of tensors that lie in `torch.save` and safetensors files, or in DCP shards.

A view may read its storage in any order, or only in part, so it can't add up a CRC on the way. Such files
go through `scan.py` first.
"""

import collections
import math
from collections.abc import Iterable, Sequence

import numpy as np

from ..errors import DamagedCheckpointError
from ..format.container import contiguous_strides
from ..format.tensors import boxes
from ..stores.base import Input, Store
from .block_threads import BLOCK_BYTES, BlockThreads, OpenFiles
from .inert_pickle import FileTensor
from .values import NamedTensor, Span, ValueReader, WholeTensor


class TensorView(NamedTensor):
    """A tensor in the file `file` of `store`, whose storage has `nbytes` from the byte `start`."""

    def __init__(
        self, key: str, layout: FileTensor, store: Store, file: str, start: int, nbytes: int
    ) -> None:
        super().__init__(key, layout.dtype, layout.shape)
        self.store, self.file, self.layout, self.start = store, file, layout, start
        if len(layout.strides) != len(self.shape) or (
            self.count and (layout.offset + _reach(self.shape, layout.strides)) * self.dtype.itemsize > nbytes
        ):
            raise DamagedCheckpointError(f"{key} does not fit its storage of {nbytes} bytes")

    def read(self, file: Input, span: Span["TensorView"], target: memoryview, memory: memoryview) -> None:
        size, layout, at = self.dtype.itemsize, self.layout, span.at
        element = np.dtype(f"u{size}" if size <= 8 else f"V{size}")
        shape, strides = self.shape, layout.strides
        steps = zip(shape, strides, contiguous_strides(shape), strict=True)
        if all(length == 1 or found == dense for length, found, dense in steps):
            shape, strides = (self.count,), (1,)
        for offsets, sizes in boxes(shape, span.start, span.stop):
            first = layout.offset + sum(map(math.prod, zip(offsets, strides, strict=True)))
            axes = [axis for axis in zip(sizes, strides, strict=True) if axis[0] > 1] or [(1, 1)]
            box = np.ndarray([length for length, _ in axes], element, target, at)
            self._gather(file, box, first, [stride for _, stride in axes], memory)
            at += box.nbytes
        if layout.is_conjugate:
            span.values(target).conj_physical_()
        if layout.is_negative:
            span.values(target).neg_()

    def _gather(
        self, file: Input, box: np.ndarray, first: int, strides: list[int], memory: memoryview
    ) -> None:
        """Halve the box until the part of the storage that it reaches over fits a block."""
        size = box.itemsize
        if (nbytes := _reach(box.shape, strides) * size) <= BLOCK_BYTES:
            content = file.read_block(memory, self.start + first * size, nbytes)
            np.copyto(box, np.ndarray(box.shape, box.dtype, content, 0, [step * size for step in strides]))
            return
        axis = max(range(box.ndim), key=lambda axis: (box.shape[axis] - 1) * strides[axis])
        half = box.shape[axis] // 2
        for part, skipped in zip(np.split(box, [half], axis), (0, half), strict=True):
            self._gather(file, part, first + skipped * strides[axis], strides, memory)


SavedTensor = WholeTensor | TensorView


class TensorReader:
    """Reads any of `tensors`, on any of `threads`."""

    def __init__(self, threads: BlockThreads, tensors: Iterable[SavedTensor]) -> None:
        self._shards: dict[str, ValueReader] = {}
        self._files: dict[str, OpenFiles] = {}
        for tensor in tensors:
            if isinstance(tensor, WholeTensor):
                if tensor.store.path not in self._shards:
                    self._shards[tensor.store.path] = ValueReader(threads, tensor.store)
            elif tensor.store.path not in self._files:
                self._files[tensor.store.path] = threads.files(tensor.store)

    @property
    def without_crc(self) -> set[str]:
        """The keys of the DCP tensors among those that have been read."""
        return {key for reader in self._shards.values() for key in reader.without_crc}

    def fill(self, target: memoryview, spans: Iterable[Span[SavedTensor]], memory: memoryview) -> None:
        """The spans have one block's bytes at most. `memory` is for reading."""
        sharded = collections.defaultdict[str, list[Span[WholeTensor]]](list)
        for tensor, *place in spans:
            if isinstance(tensor, WholeTensor):
                sharded[tensor.store.path].append(Span(tensor, *place))
                continue
            try:
                with self._files[tensor.store.path].use(tensor.file) as file:
                    tensor.read(file, Span(tensor, *place), target, memory)
            except DamagedCheckpointError as error:
                raise DamagedCheckpointError(f"{tensor.store.path_of(tensor.file)}: {error}") from error
        for path, in_store in sharded.items():
            self._shards[path].fill(target, in_store, memory)


def _reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The number of elements from a view's first to its last."""
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
