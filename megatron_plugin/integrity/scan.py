"""Takes a checkpoint's files through the reader in their own order, in blocks of whole pages."""

import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from ..engine.reader import CheckedReader, Parsed, Request, batches, bounds
from ..errors import DamagedCheckpointError
from ..format.archive import Archive, RawTensor, RunningCrc
from ..format.finite import count_non_finite
from ..format.index import Extent, Index
from ..format.layout import PAGE, round_up
from ..stores.base import Input, Store
from .block_threads import BLOCK_BYTES, MAX_WHOLE_BYTES, BlockThreads, Once
from .formats.base import Problem, Progress, ValueFindings, ValuesRequest
from .values import flat_values

_LARGEST_ELEMENT = 16

# The tensors that an item's values belong to, given the dtype that the item says it has, if it says so.
Owners = Callable[[Request, torch.dtype | None], Iterable[tuple[str, torch.dtype]]]


class FileBlock(NamedTuple):
    """Bytes `start:stop` of a file. Both are on pages, but for the file's end."""

    file: str
    start: int
    stop: int
    requests: list[Request]  # some that lie in it, or a large one that reaches into it


class _Member(NamedTuple):
    """A part of a large item that has a CRC of its own."""

    offset: int  # in the file
    crc: RunningCrc
    parsed: Parsed


def threads_for(store: Store, request: ValuesRequest) -> BlockThreads:
    backend = None if request.may_bypass_cache else "buffered"
    return BlockThreads(store, backend=backend, timeout=store.timeout)


def requests_by_file(index: Index) -> dict[str, list[Request]]:
    requests = [Request(key, extent, None) for key, extent in index.objects.items()]
    for key, entry in index.tensors.items():
        requests += [Request(key, extent, sizes) for _, sizes, extent in entry.chunks.values()]
    requests.sort(key=operator.attrgetter("extent"))
    by_file = itertools.groupby(requests, operator.attrgetter("extent.file"))
    return {name: list(in_file) for name, in_file in by_file}


def blocks_of(requests: Iterable[Request], file_size: int, max_gap: int = 64 * PAGE) -> Iterator[FileBlock]:
    """The pages that hold one file's `requests`. Two blocks in a row may share a page."""
    for batch in batches(requests, MAX_WHOLE_BYTES, max_gap):
        start, end = bounds(batch)
        first, last = start - start % PAGE, max(end, min(file_size, round_up(end)))
        cuts = range(first, last, BLOCK_BYTES) if end - start > MAX_WHOLE_BYTES else [first]
        for cut, next_cut in itertools.pairwise([*cuts, last]):
            yield FileBlock(batch[0].extent.file, cut, next_cut, batch)


class Scan:
    """Finds all that is damaged in some blocks, and with `owners` counts their NaNs and infinities.

    With an `on_block`, which gets each block after its check, it raises at the first damage instead.
    """

    def __init__(
        self,
        threads: BlockThreads,
        store: Store,
        *,
        owners: Owners | None = None,
        on_block: Callable[[FileBlock, memoryview], None] | None = None,
    ) -> None:
        self._threads, self._files = threads, threads.files(store)
        self._owners, self._on_block = owners, on_block
        self._reader = CheckedReader(store, self._note_unchecked, None if on_block else self._note_damage)
        self._findings, self._unchecked = ValueFindings(), set[tuple[Extent, str]]()
        self._damage = set[tuple[Extent, str, str]]()
        self._members = Once[list[_Member]]()
        self._counting, self._one_unusual = threading.Lock(), threading.Lock()

    def run(self, blocks: Sequence[FileBlock], progress: Progress) -> ValueFindings:
        done, total = 0, sum(block.stop - block.start for block in blocks)
        for block in self._threads.map(self._read, blocks):
            if block.requests and bounds(block.requests[:1])[1] <= block.stop:
                self._members.forget(id(block.requests[0]))
            progress(done := done + block.stop - block.start, total)
        self._findings.unchecked, self._findings.nbytes = len(self._unchecked), total
        self._findings.problems = [Problem(at.file, key, why) for at, key, why in sorted(self._damage)]
        return self._findings

    def _note_unchecked(self, request: Request) -> None:
        self._unchecked.add((request.extent, request.key))

    def _note_damage(self, request: Request, reason: str) -> None:
        self._damage.add((request.extent, request.key, reason))

    def _read(self, block: FileBlock, memory: memoryview) -> FileBlock:
        requests = [request for request in block.requests if self._is_readable(request)]
        try:
            with self._files.use(block.file) as file:
                file.check_holds(block.start, block.stop - block.start)
                count = min(block.stop + _LARGEST_ELEMENT, file.size) - block.start
                content = file.read_block(memory, block.start, count) if count else memory[:0]
                if requests and requests[0].extent.length > MAX_WHOLE_BYTES:
                    self._check_piece(file, requests[0], block, content)
                    requests = []
        except DamagedCheckpointError as error:  # Unless a piece is damaged, the file has gone or shrunk.
            for request in block.requests or [Request("padding", Extent(block.file, block.start, 0), None)]:
                self._reader.report(request, error)
            return block
        for request, item, parsed in self._reader.check_batch(requests, content, block.start):
            if self._owners:
                self._search_unusual(request, parsed)
                self._search(request, parsed, parsed.values(item) if isinstance(parsed, RawTensor) else item)
        if self._on_block:
            if content.obj is not memory.obj:  # The store has kept it in memory of its own.
                memory[: len(content)] = content
            self._on_block(block, memory)
        return block

    def _is_readable(self, request: Request) -> bool:
        if request.extent.transformed:
            self._note_unchecked(request)
            if self._owners and request.shape is not None:
                self._findings.opaque[request.key] = "it is compressed"
        return not request.extent.transformed

    def _check_piece(self, file: Input, request: Request, block: FileBlock, content: memoryview) -> None:
        for offset, crc, parsed in self._members.get(id(request), lambda: self._parse(file, request)):
            # An element belongs to the block in which it starts.
            start = max(0, round_up(block.start - offset, _LARGEST_ELEMENT))
            stop = min(crc.nbytes, round_up(block.stop - offset, _LARGEST_ELEMENT))
            if start < stop:
                piece = content[offset + start - block.start : offset + stop - block.start]
                self._search(request, parsed, piece)
                crc.add(start, piece)

    def _parse(self, file: Input, request: Request) -> list[_Member]:
        _, start, length, _ = request.extent
        if not request.is_archive:
            return [_Member(start, RunningCrc(length, request.crc), None)]
        archive, raw = self._reader.parse_edges(file, request)
        self._search_unusual(request, raw or archive)
        return [
            _Member(start + offset, archive.running_crc(name), raw if raw and name == "data/0" else archive)
            for name, (offset, _, _) in archive.records.items()
        ]

    def _search(self, request: Request, parsed: Parsed, values: memoryview) -> None:
        if self._owners and not isinstance(parsed, Archive):
            self._count(self._owners(request, parsed.dtype if parsed else None), values)

    def _search_unusual(self, request: Request, parsed: Parsed) -> None:
        if self._owners and isinstance(parsed, Archive) and request.shape is not None:
            with self._one_unusual:
                try:
                    values, dtype = flat_values(parsed, request.shape)
                    self._count(self._owners(request, dtype), values)
                except DamagedCheckpointError as error:  # It may be a subclass. The CRCs tell of damage.
                    self._findings.opaque[request.key] = str(error)[:200]

    def _count(self, owners: Iterable[tuple[str, torch.dtype]], values: memoryview) -> None:
        for key, dtype in owners:
            nans, infinities = count_non_finite(values[: len(values) - len(values) % dtype.itemsize], dtype)
            if nans or infinities:
                with self._counting:
                    self._findings.nans[key] += nans
                    self._findings.infinities[key] += infinities
