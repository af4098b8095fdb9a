"""Turns a slot into one block of a file: copies the payloads, then adds frames and CRCs."""

import math
import struct
import sys
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

import torch
from zlib_ng.zlib_ng import crc32, crc32_combine

from ..format import tensors
from ..format.layout import Block, Layout, Piece, cut_at_multiples
from .staging import Slot

# zlib-ng lets go of the GIL above this size, and taking it back from a busy thread can cost 5 ms.
_CRC_KEEPS_GIL_BYTES = 5 * 1024
_WORTH_LOSING_GIL_BYTES = 256 * 1024
# Of the GIL's time, while a thread beside a background save wants it all.
_GIL_SHARE = 0.1
_put_crc = struct.Struct("<I").pack_into


class Copier:
    """Pairs a block's pieces with where they go. `sources` has one tensor per frame."""

    def __init__(self, layout: Layout, sources: Sequence[torch.Tensor]) -> None:
        self._frames = layout.frames
        self._sources = sources
        # Holds a split tensor's dequantized values from one of its blocks to the next, for each file.
        self._resolved: dict[int, tuple[int, torch.Tensor]] = {}

    def pairs(self, block: Block, slot: Slot) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Targets and sources for one batched copy."""
        sources = [self._sources[piece.item] for piece in block.pieces]
        views = slot.views.get(block)
        if views is None:
            views = slot.views[block] = [
                slot.view(source.dtype, self._shape(source, item, stop - start), at)
                for source, (item, start, stop, at) in zip(sources, block.pieces, strict=True)
            ]
        targets = views.copy()
        if set(map(type, sources)) != {torch.Tensor}:
            sources = [self._plain(block, piece.item) for piece in block.pieces]
        for index in sorted({0, len(sources) - 1}, reverse=True):  # only the end pieces can be partial
            item, start, stop, _ = block.pieces[index]
            if stop - start != self._frames[item].nbytes:
                parts = _parts(targets[index], sources[index], start // sources[index].itemsize)
                targets[index : index + 1], sources[index : index + 1] = parts
        return targets, sources

    def _shape(self, source: torch.Tensor, item: int, nbytes: int) -> tuple[int, ...]:
        return source.shape if nbytes == self._frames[item].nbytes else (nbytes // source.dtype.itemsize,)

    def _plain(self, block: Block, item: int) -> torch.Tensor:
        kept = self._resolved.get(block.file)
        if not kept or kept[0] != item:
            kept = self._resolved[block.file] = (item, tensors.plain(self._sources[item]))
        return kept[1]


def _parts(
    target: torch.Tensor, source: torch.Tensor, first: int
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Pairs that fill the flat `target` from element `first` of `source` on, without a contiguous copy."""
    if source.is_contiguous():
        return [target], [source.view(-1)[first : first + len(target)]]
    boxes = list(tensors.boxes(source.shape, first, first + len(target)))
    runs = target.split([math.prod(sizes) for _, sizes in boxes])
    targets = [run.view(sizes) for run, (_, sizes) in zip(runs, boxes, strict=True)]
    return targets, [tensors.narrow(source, box) for box in boxes]


class _Run(NamedTuple):
    """Bytes of a payload that lie in one block and in one section."""

    nbytes: int
    crc: int


class Sealer:
    """Writes heads, tails and CRCs around copied payloads. Blocks must be started in order."""

    def __init__(self, layout: Layout, *, beside_training: bool) -> None:
        self.crcs = [0] * len(layout.frames)
        self._frames = layout.frames
        self._beside_training = beside_training
        # Threads that seal small shards at once spend their time handing the GIL to each other.
        self._one_at_a_time = threading.Lock()
        self._split: dict[int, dict[int, list[_Run]]] = {}  # by item, and by the start of its piece
        self._changed = threading.Condition()
        self._cancelled = False

    def seal(self, block: Block, memory: memoryview) -> None:
        # Only the end pieces can be partial. A later block waits for the last, and the first waits itself.
        first, *rest = block.pieces
        if rest:
            self._seal_piece(rest.pop(), memory)
        small = [piece for piece in rest if piece.stop < _WORTH_LOSING_GIL_BYTES]
        if len(small) < len(rest):
            for piece in rest:
                if piece.stop >= _WORTH_LOSING_GIL_BYTES:
                    self._seal_piece(piece, memory)
        if small:
            with self._one_at_a_time:
                started = time.thread_time()
                self._seal_small(small, memory)
                if self._beside_training and not self._cancelled:
                    _give_way(time.thread_time() - started)
        self._seal_piece(first, memory)
        memory[block.used : block.length] = bytes(block.length - block.used)

    def cancel(self) -> None:
        with self._changed:
            self._cancelled = True
            self._changed.notify_all()

    def _seal_small(self, whole: list[Piece], memory: memoryview) -> None:
        frames, crcs, checksum = self._frames, self.crcs, _crc_with_gil if self._beside_training else crc32
        for item, _, nbytes, at in whole:
            head, _, tail, crc_at, _, _ = frames[item]
            end = at + nbytes
            memory[at - len(head) : at] = head
            memory[end : end + len(tail)] = tail
            crcs[item] = crc = checksum(memory[at:end])
            for offset in crc_at:
                _put_crc(memory, end + offset, crc)

    def _seal_piece(self, piece: Piece, memory: memoryview) -> None:
        item, start, stop, at = piece
        head, nbytes, tail, crc_at, _, sections = self._frames[item]
        end, section_bytes = at + stop - start, sections.nbytes if sections else max(nbytes, 1)
        if not start:
            memory[at - len(head) : at] = head
        runs = [
            _Run(last - first, self._crc(memory[at + first - start : at + last - start]))
            for first, last in cut_at_multiples(start, stop, section_bytes)
        ]
        if stop < nbytes:
            with self._changed:
                self._split.setdefault(item, {})[start] = runs
                self._changed.notify_all()
            return
        by_section = _joined([*self._runs_before(item, start), *runs], section_bytes)
        self.crcs[item] = crc = _joined(by_section, nbytes)[0].crc
        memory[end : end + len(tail)] = tail
        for offset in crc_at:
            _put_crc(memory, end + offset, crc)
        if sections:
            struct.pack_into(f"<{len(by_section)}I", memory, end + sections.at, *(s.crc for s in by_section))

    def _crc(self, content: memoryview) -> int:
        keeps_gil = self._beside_training and len(content) < _WORTH_LOSING_GIL_BYTES
        return _crc_with_gil(content) if keeps_gil else crc32(content)

    def _runs_before(self, item: int, end: int) -> list[_Run]:
        runs, position = list[_Run](), 0
        while position < end:
            with self._changed:
                while not (piece := self._split.get(item, {}).pop(position, None)):
                    if self._cancelled:
                        raise InterruptedError("the save was cancelled")
                    self._changed.wait()
            runs += piece
            position += sum(run.nbytes for run in piece)
        return runs


def _joined(runs: list[_Run], nbytes: int) -> list[_Run]:
    """Join neighbours until they have `nbytes`."""
    joined = runs[:1]
    for run in runs[1:]:
        if (last := joined[-1]).nbytes < nbytes:
            joined[-1] = _Run(last.nbytes + run.nbytes, crc32_combine(last.crc, run.crc, run.nbytes))
        else:
            joined.append(run)
    return joined


def _crc_with_gil(content: memoryview) -> int:
    crc = 0
    for offset in range(0, len(content), _CRC_KEEPS_GIL_BYTES):
        crc = crc32(content[offset : offset + _CRC_KEEPS_GIL_BYTES], crc)
    return crc


def _give_way(held_s: float) -> None:
    """After keeping the GIL for `held_s`. If it is slow to come back, training is busy in Python."""
    interval, started = sys.getswitchinterval(), time.monotonic()
    time.sleep(0)
    if (waited := time.monotonic() - started) >= interval:
        time.sleep(max(0.0, held_s / _GIL_SHARE - held_s - waited - interval))
