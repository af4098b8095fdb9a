"""Reads runs of a whole tensor's elements, however it was sharded.

In row-major order, a run of the tensor meets each shard in one run of that shard. So a pass over the tensor
reads each byte once, and a shard's CRC is known when its last piece has been read.
"""

import bisect
import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ..errors import DamagedCheckpointError, FastCkptError
from ..format import tensors
from ..format.archive import Templates, compare_shape, in_memory
from ..format.container import contiguous_strides
from ..format.index import Chunk, TensorEntry
from ..format.padding import padding_of
from ..stores.base import Input, Store
from .readers import BLOCK_BYTES, OVERHANG_BYTES, Readers
from .scan import Crc, bytes_of, check_is_backed, flat_values

_MAX_GAP_BYTES = 256 << 10  # reading through it is cheaper than another request


class _Shard(NamedTuple):
    """The elements `start:stop` of `box`."""

    box: tensors.Box
    start: int
    stop: int
    chunk: Chunk


class WholeTensor:
    def __init__(self, key: str, entry: TensorEntry, real_shape: tuple[int, ...] | None) -> None:
        """`real_shape` is that of a tensor whose shards were flattened."""
        self.key, self.dtype, self._entry = key, entry.dtype, entry
        self.shape = entry.shape if real_shape is None else real_shape
        self.count = math.prod(self.shape)
        self.nbytes = self.count * self.dtype.itemsize
        self.place = min(chunk.extent for chunk in entry.chunks.values())
        self.padding = padding_of(key, entry)  # which reads as zeros
        self._is_flattened = real_shape is not None

    def check_is_covered(self) -> None:
        if (held := sum(math.prod(chunk.sizes) for chunk in self._entry.chunks.values())) != self.count:
            raise FastCkptError(f"the shards of {self.key} hold {held} elements, but it has {self.count}")
        try:
            for chunk in self._entry.chunks.values():
                check_is_backed(chunk.sizes, chunk.extent.length)
        except DamagedCheckpointError as error:
            raise DamagedCheckpointError(f"{self.key} can't be read: {error}") from error

    def runs(self, start: int, stop: int) -> Iterator[tuple[_Shard, int, int]]:
        """Each shard with some of the elements `start:stop`, and which elements of its box those are."""
        shards, firsts, reach = self._shards
        for shard in shards[bisect.bisect_left(reach, start) : bisect.bisect_left(firsts, stop)]:
            first = max(shard.start, self._before(shard.box, start))
            last = min(shard.stop, self._before(shard.box, stop))
            if first < last:
                yield shard, first, last

    @functools.cached_property
    def strides(self) -> tuple[int, ...]:
        return contiguous_strides(self.shape)

    def position(self, *points: Iterable[int]) -> int:
        """Of the element at the sum of `points`."""
        return sum(at * step for point in points for at, step in zip(point, self.strides, strict=True))

    @functools.cached_property
    def _shards(self) -> tuple[list[_Shard], list[int], list[int]]:
        """In order of their first elements. Then those, and the last element of any shard so far."""
        shards = [self._shard(chunk) for chunk in self._entry.chunks.values() if all(chunk.sizes)]
        shards.sort(key=lambda shard: shard.box[0])
        lasts = (self.position(offsets, [size - 1 for size in sizes]) for (offsets, sizes), *_ in shards)
        return shards, [self.position(s.box[0]) for s in shards], list(itertools.accumulate(lasts, max))

    def _shard(self, chunk: Chunk) -> _Shard:
        if not self._is_flattened:
            return _Shard((chunk.offsets, chunk.sizes), 0, math.prod(chunk.sizes), chunk)
        grid = self._entry.shape[:-1]
        sizes = tuple(whole // parts for whole, parts in zip(self.shape, grid, strict=False))
        fits = len(grid) == len(self.shape) and self._entry.shape[-1:] == (math.prod(sizes),)
        if not fits or math.prod(self._entry.shape) != self.count or math.prod(chunk.sizes[:-1]) != 1:
            raise DamagedCheckpointError(f"the flattened shards of {self.key} don't fit its shape")
        offsets = tuple(at * size for at, size in zip(chunk.offsets, sizes, strict=False))
        return _Shard((offsets, sizes), chunk.offsets[-1], chunk.offsets[-1] + chunk.sizes[-1], chunk)

    def _before(self, box: tensors.Box, position: int) -> int:
        """How many elements of `box` come before the tensor's element at `position`."""
        count, inner = 0, math.prod(box[1])
        for offset, size, step in zip(*box, self.strides, strict=True):
            index, position = divmod(position, step)
            inner //= size
            if not offset <= index < offset + size:
                return count + (size * inner if index > offset else 0)
            count += (index - offset) * inner
        return count + position  # which is zero, but for the end of a scalar


class Span(NamedTuple):
    """Elements `start:stop` of a tensor, wanted at byte `at` of a buffer."""

    tensor: WholeTensor
    start: int
    stop: int
    at: int


class _Run(NamedTuple):
    span: Span
    shard: _Shard
    first: int
    last: int


class _Opened:
    """A shard that is read in pieces."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.crc: Crc | None = None
        self.offset = 0  # of its values in the file
        self.values: memoryview | None = None  # of one that had to be loaded whole


class ValueReader:
    """For the threads of `readers`. No value is known to be intact until all of its tensor has been read."""

    def __init__(self, readers: Readers, store: Store) -> None:
        self.without_crc: set[str] = set()
        self._store, self._files = store, readers.files(store)
        self._templates = Templates()
        self._opened: dict[tuple[str, Chunk], _Opened] = {}

    def fill(self, target: memoryview, spans: Iterable[Span], memory: memoryview) -> None:
        """The spans have one block's bytes at most. `memory` is for reading."""
        runs = []
        for span in spans:
            found = [_Run(span, *run) for run in span.tensor.runs(span.start, span.stop)]
            if sum(run.last - run.first for run in found) != span.stop - span.start:
                raise FastCkptError(f"the shards of {span.tensor.key} overlap or leave a gap")
            runs += found
        runs.sort(key=lambda run: run.shard.chunk.extent)
        for name, in_file in itertools.groupby(runs, key=lambda run: run.shard.chunk.extent.file):
            with self._files.use(name) as file:
                whole = []
                for run in in_file:
                    is_all = (run.first, run.last) == (run.shard.start, run.shard.stop)
                    if is_all and run.shard.chunk.extent.length <= BLOCK_BYTES + OVERHANG_BYTES:
                        whole.append(run)
                    else:
                        with self._naming(run):
                            _scatter(self._piece(file, run, memory), run, target)
                for batch in _batches(whole):
                    self._read_batch(file, batch, memory, target)

    def _read_batch(self, file: Input, batch: list[_Run], memory: memoryview, target: memoryview) -> None:
        extents = [run.shard.chunk.extent for run in batch]
        start, end = extents[0].offset, max(extent.offset + extent.length for extent in extents)
        with self._naming(batch[0]):
            block = file.read_block(memory, start, end - start)
        for run, extent in zip(batch, extents, strict=True):
            with self._naming(run):
                _scatter(self._decode(run, block[extent.offset - start :][: extent.length]), run, target)

    def _decode(self, run: _Run, content: memoryview) -> memoryview:
        tensor, shape = run.span.tensor, run.shard.chunk.sizes
        raw = self._templates.match(content)
        if not raw or raw.dtype != tensor.dtype:
            archive = in_memory(content)
            if not archive.has_crcs:
                self.without_crc.add(tensor.key)
            if not (raw := archive.raw_tensor()) or raw.dtype != tensor.dtype:
                return bytes_of(flat_values(archive, shape, tensor.dtype))
            archive.check()
            if archive.has_crcs:
                self._templates.learn(content, raw)
        compare_shape(raw.shape, shape)
        return content[raw.data.offset :][: raw.data.nbytes]

    def _piece(self, file: Input, run: _Run, memory: memoryview) -> memoryview:
        tensor, shard = run.span.tensor, run.shard
        opened = self._opened.setdefault((tensor.key, shard.chunk), _Opened())
        with opened.lock:
            crc = opened.crc or self._open(file, tensor, shard.chunk, opened)
        start, nbytes = (n * tensor.dtype.itemsize for n in (run.first - shard.start, run.last - run.first))
        if opened.values is None:
            content = file.read_block(memory, opened.offset + start, nbytes)
        else:
            content = opened.values[start : start + nbytes]
        if crc.add(start, content):
            del self._opened[tensor.key, shard.chunk]
        return content

    def _open(self, file: Input, tensor: WholeTensor, chunk: Chunk, opened: _Opened) -> Crc:
        archive = file.archive(chunk.extent.offset, chunk.extent.length)
        if not archive.has_crcs:
            self.without_crc.add(tensor.key)
        if (raw := archive.raw_tensor()) and raw.dtype == tensor.dtype:
            compare_shape(raw.shape, chunk.sizes)
            opened.offset = chunk.extent.offset + raw.data.offset
            opened.crc = Crc(raw.data.nbytes, raw.data.crc if archive.has_crcs else None)
        else:
            opened.values = bytes_of(flat_values(archive, chunk.sizes, tensor.dtype))
            opened.crc = Crc(len(opened.values), None)
        return opened.crc

    @contextlib.contextmanager
    def _naming(self, run: _Run) -> Iterator[None]:
        try:
            yield
        except DamagedCheckpointError as error:
            path = self._store.path_of(run.shard.chunk.extent.file)
            raise DamagedCheckpointError(f"{run.span.tensor.key} in {path} can't be read: {error}") from error


def _batches(runs: list[_Run]) -> Iterator[list[_Run]]:
    batch: list[_Run] = []
    start = end = 0
    for run in runs:
        _, offset, length, _ = run.shard.chunk.extent
        if batch and (
            offset + length - start > BLOCK_BYTES + OVERHANG_BYTES or offset - end > _MAX_GAP_BYTES
        ):
            yield batch
            batch = []
        start, end = start if batch else offset, offset + length
        batch.append(run)
    if batch:
        yield batch


def _scatter(content: memoryview, run: _Run, target: memoryview) -> None:
    """By numpy, which lets go of the GIL and checks each view against its buffer."""
    tensor, (origin, shape) = run.span.tensor, run.shard.box
    size, done = tensor.dtype.itemsize, 0
    if run.shard.chunk.extent in tensor.padding:
        content = memoryview(bytes(len(content)))
    element = np.dtype(f"u{size}" if size <= 8 else f"V{size}")
    for offsets, sizes in tensors.boxes(shape, run.first, run.last):
        at = run.span.at + (tensor.position(origin, offsets) - run.span.start) * size
        axes = [(n, step * size) for n, step in zip(sizes, tensor.strides, strict=True) if n > 1]
        lengths, strides = [n for n, _ in axes], [step for _, step in axes]
        source = np.ndarray(lengths, element, content, done)
        np.copyto(np.ndarray(lengths, element, target, at, strides or None), source)
        done += source.nbytes
