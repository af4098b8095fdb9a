"""Reads runs of a whole tensor's elements, however it was sharded.

In row-major order, a run of the tensor meets each shard in one run of that shard. So a pass over the tensor
reads each byte once, and a shard's CRC is known when its last piece has been read.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch

from ..engine.reader import CheckedReader, Parsed, Request, batches, bounds
from ..errors import DamagedCheckpointError, FastCkptError, describe
from ..format import tensors
from ..format.archive import Archive, RawTensor, RunningCrc, in_memory
from ..format.container import contiguous_strides
from ..format.index import Chunk, TensorEntry
from ..format.padding import padding_of
from ..stores.base import Input, Store
from .block_threads import MAX_WHOLE_BYTES, BlockThreads, Once

_MAX_GAP_BYTES = 256 << 10  # Reading through it is cheaper than another request.
MAX_IMPLIED_ELEMENTS = 1 << 22  # of a sparse or an expanded tensor


class _Shard(NamedTuple):
    """The elements `start:stop` of `box`."""

    box: tensors.Box
    start: int
    stop: int
    chunk: Chunk


class NamedTensor:
    """What is known of a tensor before its values are read, wherever they are."""

    def __init__(self, key: str, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        self.key, self.dtype, self.shape = key, dtype, shape
        self.count = math.prod(shape)
        self.nbytes = self.count * dtype.itemsize


class WholeTensor(NamedTensor):
    """A tensor of the DCP directory `store`."""

    def __init__(
        self, store: Store, key: str, entry: TensorEntry, real_shape: tuple[int, ...] | None, prefix: str = ""
    ) -> None:
        """`real_shape` is that of a tensor whose shards were flattened. `prefix` goes before its key."""
        super().__init__(prefix + key, entry.dtype, entry.shape if real_shape is None else real_shape)
        self.store, self._entry = store, entry
        self.place = min(chunk.extent for chunk in entry.chunks.values())
        self.padding = padding_of(key, entry)  # which reads as zeros
        self._is_flattened = real_shape is not None

    def check_is_covered(self) -> None:
        if (held := sum(math.prod(chunk.sizes) for chunk in self._entry.chunks.values())) != self.count:
            raise FastCkptError(f"the shards of {self.key} hold {held} elements, but it has {self.count}")
        try:
            for chunk in self._entry.chunks.values():
                _check_is_backed(chunk.sizes, chunk.extent.length)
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


T = TypeVar("T", bound=NamedTensor, covariant=True)


class Span(NamedTuple, Generic[T]):
    """Elements `start:stop` of a tensor, wanted at byte `at` of a buffer."""

    tensor: T
    start: int
    stop: int
    at: int

    def values(self, buffer: memoryview) -> torch.Tensor:
        return torch.frombuffer(buffer, dtype=self.tensor.dtype, count=self.stop - self.start, offset=self.at)


class _ShardRun(NamedTuple):
    """The elements `first:last` of a shard's box."""

    span: Span[WholeTensor]
    shard: _Shard
    first: int
    last: int

    def request(self) -> Request:
        return Request(self.span.tensor.key, self.shard.chunk.extent, self.shard.chunk.sizes)

    def takes_one_read(self) -> bool:
        is_all = (self.first, self.last) == (self.shard.start, self.shard.stop)
        return is_all and self.shard.chunk.extent.length <= MAX_WHOLE_BYTES


class ValueReader:
    """Any of `threads` may use it. No value is known to be intact until all of its tensor has been read."""

    def __init__(self, threads: BlockThreads, store: Store) -> None:
        self.without_crc = set[str]()
        self._reader = CheckedReader(store, lambda request: self.without_crc.add(request.key))
        self._store, self._files = store, threads.files(store)
        # A shard that is read in pieces has its values at an offset of its file, or had to be loaded whole.
        self._begun = Once[tuple[RunningCrc, int | memoryview]]()

    def fill(self, target: memoryview, spans: Iterable[Span[WholeTensor]], memory: memoryview) -> None:
        """The spans have one block's bytes at most. `memory` is for reading."""
        runs = []
        for span in spans:
            found = [_ShardRun(span, *run) for run in span.tensor.runs(span.start, span.stop)]
            if sum(run.last - run.first for run in found) != span.stop - span.start:
                raise FastCkptError(f"the shards of {span.tensor.key} overlap or leave a gap")
            runs += found
        runs.sort(key=lambda run: run.shard.chunk.extent)
        for name, in_file in itertools.groupby(runs, key=lambda run: run.shard.chunk.extent.file):
            with self._files.use(name) as file:
                whole = []
                for run in in_file:
                    if run.takes_one_read():
                        whole.append(run)
                    else:
                        _scatter(self._piece(file, run, memory), run, target)
                for run, (_, content, parsed) in zip(whole, self._read(file, whole, memory), strict=True):
                    if isinstance(parsed, RawTensor) and parsed.dtype == run.span.tensor.dtype:
                        _scatter(parsed.values(content), run, target)
                    else:
                        archive = parsed if isinstance(parsed, Archive) else in_memory(content)
                        _scatter(self._converted(archive, run), run, target)

    def _read(
        self, file: Input, runs: list[_ShardRun], memory: memoryview
    ) -> Iterator[tuple[Request, memoryview, Parsed]]:
        for batch in batches(map(_ShardRun.request, runs), MAX_WHOLE_BYTES, _MAX_GAP_BYTES):
            start, end = bounds(batch)
            with self._reader.naming(batch[0]):
                block = file.read_block(memory, start, end - start)
            yield from self._reader.check_batch(batch, block, start)

    def _piece(self, file: Input, run: _ShardRun, memory: memoryview) -> memoryview:
        tensor, shard = run.span.tensor, run.shard
        start, nbytes = (n * tensor.dtype.itemsize for n in (run.first - shard.start, run.last - run.first))
        crc, values = self._begun.get((tensor.key, shard.chunk), lambda: self._begin(file, run))
        with self._reader.naming(run.request()):
            if isinstance(values, int):
                content = file.read_block(memory, values + start, nbytes)
            else:
                content = values[start : start + nbytes]
            if crc.add(start, content):
                self._begun.forget((tensor.key, shard.chunk))
        return content

    def _begin(self, file: Input, run: _ShardRun) -> tuple[RunningCrc, int | memoryview]:
        with self._reader.naming(request := run.request()):
            archive, raw = self._reader.parse_edges(file, request)
            if raw and raw.dtype == run.span.tensor.dtype:
                return archive.running_crc("data/0"), request.extent.offset + raw.data.offset
            archive.check()
        values = self._converted(archive, run)
        return RunningCrc(len(values), None), values

    def _converted(self, archive: Archive, run: _ShardRun) -> memoryview:
        """The archive's CRCs match, so a failure here is no sign of damage."""
        try:
            return flat_values(archive, run.shard.chunk.sizes, run.span.tensor.dtype)[0]
        except DamagedCheckpointError as error:
            path = self._store.path_of(run.shard.chunk.extent.file)
            raise DamagedCheckpointError(f"{run.span.tensor.key} in {path} can't be read: {error}") from error


def flat_values(
    archive: Archive, shape: tuple[int, ...], dtype: torch.dtype | None = None
) -> tuple[memoryview, torch.dtype]:
    """Load, whole, a container that is not one contiguous tensor of `dtype`."""
    tensor = archive.load_unusual(shape)
    _check_is_backed(shape, sum(record.nbytes for record in archive.records.values()))
    try:
        dense = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        flat = torch.empty(shape, dtype=dtype or dense.dtype).copy_(dense).view(-1)
    except (RuntimeError, TypeError) as error:
        raise DamagedCheckpointError(f"torch can't copy it ({describe(error)[:200]})") from error
    return flat.view(torch.uint8).numpy().data if len(flat) else memoryview(b""), flat.dtype


def _check_is_backed(shape: tuple[int, ...], nbytes: int) -> None:
    """Without this, a few bytes could claim any amount of memory and disk."""
    if math.prod(shape) > nbytes + MAX_IMPLIED_ELEMENTS:
        raise DamagedCheckpointError(f"a shard of shape {shape} is stored in only {nbytes} bytes")


def _scatter(content: memoryview, run: _ShardRun, target: memoryview) -> None:
    """Copy by numpy, which lets go of the GIL and checks each view against its buffer."""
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
