"""Reads a checkpoint's files once, in large blocks, and checks every item on the way."""

import collections
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from zlib_ng.zlib_ng import crc32, crc32_combine

from ..errors import DamagedCheckpointError, describe
from ..format.archive import Archive, RawTensor, Templates, compare_crc, compare_shape, in_memory
from ..format.finite import count_non_finite
from ..format.index import Extent, Index
from ..format.layout import PAGE, round_up
from ..format.padding import padding_of
from ..stores.base import Input, Store
from .checkup import Problem
from .file_tensors import FileTensor
from .readers import BLOCK_BYTES, OVERHANG_BYTES, Readers

Progress = Callable[[int, int], None]  # gets bytes done and bytes in all

_LARGEST_ELEMENT = 16
_MAX_IMPLIED_ELEMENTS = 1 << 22  # of a sparse or an expanded tensor


class Item(NamedTuple):
    key: str
    extent: Extent
    shape: tuple[int, ...] | None = None  # None for a pickled object
    is_padding: bool = False


class Block(NamedTuple):
    """Bytes `start:stop` of a file. Both are on pages, but for the file's end."""

    file: str
    start: int
    stop: int
    items: list[Item]  # all that reach into it


@dataclass
class Findings:
    problems: list[Problem] = field(default_factory=list)
    unchecked: int = 0  # items without a CRC
    nans: collections.Counter[str] = field(default_factory=collections.Counter)
    infinities: collections.Counter[str] = field(default_factory=collections.Counter)
    opaque: dict[str, str] = field(default_factory=dict)  # tensors whose values can't be looked at, and why

    def count(self, key: str, content: memoryview, dtype: torch.dtype) -> None:
        nans, infinities = count_non_finite(content, dtype)
        if nans or infinities:
            self.nans[key] += nans
            self.infinities[key] += infinities

    def add(self, other: "Findings") -> None:
        self.problems += other.problems
        self.unchecked += other.unchecked
        self.nans.update(other.nans)
        self.infinities.update(other.infinities)
        self.opaque |= other.opaque


def items_of(index: Index) -> dict[str, list[Item]]:
    """By file, in the order in which they lie there."""
    items = [Item(key, extent) for key, extent in index.objects.items()]
    for key, entry in index.tensors.items():
        padding = padding_of(key, entry)
        items += [Item(key, extent, sizes, extent in padding) for _, sizes, extent in entry.chunks.values()]
    by_file = collections.defaultdict(list)
    for item in sorted(items, key=lambda item: item.extent):
        by_file[item.extent.file].append(item)
    return dict(by_file)


def blocks_of(file: str, items: list[Item], size: int, *, whole: bool) -> list[Block]:
    """The `whole` file, or only the pages that hold `items`."""
    runs = [[0, size]] if whole else []
    for _, offset, length, _ in [] if whole else (item.extent for item in items):
        start, stop = offset - offset % PAGE, min(size, round_up(offset + length))
        if runs and start <= runs[-1][1]:
            runs[-1][1] = max(runs[-1][1], stop)
        else:
            runs.append([start, stop])
    blocks, waiting, reaching = [], collections.deque(items), list[Item]()
    for first, last in runs:
        for start in range(first, max(last, first + 1), BLOCK_BYTES):
            stop = min(last, start + BLOCK_BYTES)
            reaching = [item for item in reaching if item.extent.offset + item.extent.length > start]
            while waiting and (waiting[0].extent.offset < stop or waiting[0].extent.offset == stop == last):
                reaching.append(waiting.popleft())
            blocks.append(Block(file, start, stop, reaching))
    return blocks


def flat_values(archive: Archive, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> torch.Tensor:
    """For a container that is not one contiguous tensor. It is held in memory whole."""
    tensor = archive.load_unusual()
    compare_shape(tensor.shape, shape)
    check_is_backed(shape, sum(record.nbytes for record in archive.records.values()))
    try:
        dense = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
        return torch.empty(shape, dtype=dtype or dense.dtype).copy_(dense).view(-1)
    except (RuntimeError, TypeError) as error:
        raise DamagedCheckpointError(f"torch can't copy it ({describe(error)[:200]})") from error


def check_is_backed(shape: tuple[int, ...], nbytes: int) -> None:
    """Or a few bytes could claim any amount of memory and disk."""
    if math.prod(shape) > nbytes + _MAX_IMPLIED_ELEMENTS:
        raise DamagedCheckpointError(f"a shard of shape {shape} is stored in only {nbytes} bytes")


def bytes_of(flat: torch.Tensor) -> memoryview:
    return flat.view(torch.uint8).numpy().data if len(flat) else memoryview(b"")


class Crc:
    """Joins the CRCs of a member's pieces, which come in any order."""

    def __init__(self, nbytes: int, expected: int | None) -> None:
        self._nbytes, self._expected = nbytes, expected
        self._pieces: dict[int, tuple[int, int]] = {}
        self._joined = self._crc = 0
        self._lock = threading.Lock()

    def add(self, start: int, content: memoryview) -> bool:
        """Whether that was the last piece. Raises if they then don't match."""
        piece = crc32(content), len(content)
        with self._lock:
            self._pieces[start] = piece
            while self._joined in self._pieces:
                crc, nbytes = self._pieces.pop(self._joined)
                self._crc, self._joined = crc32_combine(self._crc, crc, nbytes), self._joined + nbytes
            if self._joined == self._nbytes and self._expected is not None:
                compare_crc(self._crc, self._expected)
            return self._joined == self._nbytes


class _Split:
    """An item that lies in several blocks. The first to get here reads its head and its tail."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.archive: Archive | None = None
        self.raw: RawTensor | None = None
        self.crcs: dict[str, Crc] = {}
        self.is_opened = False


class Scan:
    """With `finite`, it counts NaNs and infinities too. `on_block` gets each block after its check."""

    def __init__(
        self,
        readers: Readers,
        store: Store,
        *,
        finite: bool = False,
        on_block: Callable[[Block, memoryview, memoryview], None] | None = None,
    ) -> None:
        self.findings = Findings()
        self._readers, self._files = readers, readers.files(store)
        self._finite, self._on_block = finite, on_block
        self._templates = Templates()
        self._split: dict[Item, _Split] = {}
        self._one_unusual = threading.Lock()

    def run(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Yields each block once `findings` has what is known by its end."""
        for block, findings in self._readers.map(self._read, blocks):
            self.findings.add(findings)
            for item in block.items if self._split else ():
                if item.extent.offset + item.extent.length <= block.stop:
                    self._split.pop(item, None)
            yield block

    def _read(self, block: Block, memory: memoryview) -> tuple[Block, Findings]:
        findings, end = Findings(), block.stop + _LARGEST_ELEMENT
        for _, offset, length, _ in (item.extent for item in block.items):
            end = max(end, offset + length) if length <= OVERHANG_BYTES else end
        with self._files.use(block.file) as file:
            file.check_holds(block.start, block.stop - block.start)
            count = min(end, file.size) - block.start
            content = file.read_block(memory, block.start, count) if count else memory[:0]
            for item in block.items:
                at, length = item.extent.offset - block.start, item.extent.length
                try:
                    if item.extent.transformed:
                        findings.unchecked += at >= 0
                        if self._finite and item.shape is not None:
                            findings.opaque[item.key] = "it is compressed"
                    elif length > OVERHANG_BYTES and not 0 <= at <= block.stop - block.start - length:
                        self._check_part(file, item, block, content, findings)
                    elif at >= 0:
                        self._check_whole(item, content[at : at + length], findings)
                except DamagedCheckpointError as error:
                    findings.problems.append(Problem(block.file, item.key, str(error)))
        if self._on_block:
            self._on_block(block, content, memory)
        return block, findings

    def _check_whole(self, item: Item, content: memoryview, findings: Findings) -> None:
        raw = None if item.shape is None else self._templates.match(content)
        if not raw:
            archive = in_memory(content)
            archive.check()
            findings.unchecked += not archive.has_crcs
            if item.shape is None:
                return
            if not (raw := archive.raw_tensor()):
                return self._look_at_unusual(item, archive, findings)
            if archive.has_crcs:
                self._templates.learn(content, raw)
        assert item.shape is not None
        compare_shape(raw.shape, item.shape)
        if self._finite and not item.is_padding:
            findings.count(item.key, content[raw.data.offset :][: raw.data.nbytes], raw.dtype)

    def _check_part(
        self, file: Input, item: Item, block: Block, content: memoryview, findings: Findings
    ) -> None:
        split = self._split.setdefault(item, _Split())
        with split.lock:
            if not split.is_opened:
                self._open(file, item, split, findings)
        for name, (offset, nbytes, _) in split.archive.records.items() if split.archive else ():
            raw = split.raw if name == "data/0" else None
            # An element belongs to the block in which it starts.
            at, step = item.extent.offset + offset - block.start, raw.dtype.itemsize if raw else 1
            start = max(0, round_up(-at, step))
            stop = min(nbytes, round_up(block.stop - block.start - at, step))
            if start < stop:
                piece = content[at + start : at + stop]
                if raw and self._finite:
                    findings.count(item.key, piece, raw.dtype)
                split.crcs[name].add(start, piece)

    def _open(self, file: Input, item: Item, split: _Split, findings: Findings) -> None:
        split.is_opened = True
        archive = file.archive(item.extent.offset, item.extent.length)
        findings.unchecked += not archive.has_crcs
        if item.shape is not None and (raw := archive.raw_tensor()):
            compare_shape(raw.shape, item.shape)
            split.raw = raw
        elif item.shape is not None:
            self._look_at_unusual(item, archive, findings)
        for name, (_, nbytes, crc) in archive.records.items():
            split.crcs[name] = Crc(nbytes, crc if archive.has_crcs else None)
        split.archive = archive

    def _look_at_unusual(self, item: Item, archive: Archive, findings: Findings) -> None:
        if self._finite and item.shape is not None:
            with self._one_unusual:
                try:
                    flat = flat_values(archive, item.shape)
                    findings.count(item.key, bytes_of(flat), flat.dtype)
                except DamagedCheckpointError as error:  # such as a tensor subclass; the CRCs tell of damage
                    findings.opaque[item.key] = str(error)[:200]


def scan_shards(
    readers: Readers, store: Store, index: Index, progress: Progress, *, finite: bool
) -> Findings:
    """Leaves out items whose file is missing or too short, which `examine` reports."""
    blocks = []
    for name, items in items_of(index).items():
        try:
            size = store.size(name)
        except DamagedCheckpointError:
            continue
        present = [item for item in items if item.extent.offset + item.extent.length <= size]
        dense = 2 * sum(item.extent.length for item in present) > size
        blocks += blocks_of(name, present, size, whole=dense)
    scan, done, total = Scan(readers, store, finite=finite), 0, sum(b.stop - b.start for b in blocks)
    finished = 0
    try:
        for block in scan.run(blocks):
            finished += 1
            progress(done := done + block.stop - block.start, total)
    except DamagedCheckpointError as error:  # the file has gone, or shrunk, since
        scan.findings.problems.append(Problem(blocks[finished].file, None, str(error)))
    return scan.findings


def scan_file(
    readers: Readers,
    store: Store,
    name: str,
    tensors: Mapping[str, FileTensor],
    progress: Progress,
    *,
    finite: bool,
) -> Findings:
    """For a `torch.save` file. What is found in a storage counts for all `tensors` that are views of it."""
    files, result = readers.files(store), Findings()
    users = collections.defaultdict(list)
    for key, tensor in tensors.items():
        users[tensor.member].append((key, tensor.dtype))
    with files.use(name) as file:
        archive = file.archive(0, file.size)
        crcs = {m: Crc(n, crc if archive.has_crcs else None) for m, (_, n, crc) in archive.records.items()}

        def read(piece: tuple[str, int], memory: memoryview) -> tuple[int, Findings]:
            (member, start), findings = piece, Findings()
            offset, nbytes, _ = archive.records[member]
            content = file.read_block(memory, offset + start, min(BLOCK_BYTES, nbytes - start))
            for key, dtype in users.get(member, ()) if finite else ():
                findings.count(key, content[: len(content) - len(content) % dtype.itemsize], dtype)
            try:
                crcs[member].add(start, content)
            except DamagedCheckpointError as error:
                keys = sorted(key for key, _ in users.get(member, ())) or [member]
                findings.problems += [Problem(name, key, str(error)) for key in keys]
            return offset + start, findings

        pieces = ((m, at) for m, (_, n, _) in archive.records.items() for at in range(0, n, BLOCK_BYTES))
        for position, findings in readers.map(read, pieces):
            result.add(findings)
            progress(position, file.size)
    result.unchecked += not archive.has_crcs
    return result
