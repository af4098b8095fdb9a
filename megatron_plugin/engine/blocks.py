"""Turns a slot into one block of a file: copies the payloads, then adds frames and CRCs."""

import math
import struct
import threading
from collections.abc import Sequence

import torch
from zlib_ng.zlib_ng import crc32, crc32_combine

from ..format import tensors
from ..format.layout import Block, Layout
from .staging import Slot

# zlib-ng lets go of the GIL above this size, and taking it back from a busy thread can cost 5 ms.
_CRC_KEEPS_GIL_BYTES = 5 * 1024
_WORTH_LOSING_GIL_BYTES = 256 * 1024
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


class Sealer:
    """Writes heads, tails and CRCs around copied payloads. Blocks must be started in order."""

    def __init__(self, layout: Layout, *, beside_training: bool) -> None:
        self.crcs = [0] * len(layout.frames)
        self._frames = layout.frames
        self._small = _WORTH_LOSING_GIL_BYTES if beside_training else 0
        self._split: dict[int, dict[int, tuple[int, int]]] = {}  # item -> start -> (stop, CRC)
        self._changed = threading.Condition()
        self._cancelled = False

    def seal(self, block: Block, memory: memoryview) -> None:
        # Backwards: the last piece is the one that a later block waits for, the first the one that waits.
        for item, start, stop, at in reversed(block.pieces):
            head, nbytes, tail, crc_at, _ = self._frames[item]
            end = at + stop - start
            if not start:
                memory[at - len(head) : at] = head
            crc = 0
            if crc_at and stop - start < self._small:
                for offset in range(at, end, _CRC_KEEPS_GIL_BYTES):
                    crc = crc32(memory[offset : min(end, offset + _CRC_KEEPS_GIL_BYTES)], crc)
            elif crc_at:
                crc = crc32(memory[at:end])
            if stop < nbytes:
                with self._changed:
                    self._split.setdefault(item, {})[start] = (stop, crc)
                    self._changed.notify_all()
                continue
            self.crcs[item] = crc = (
                crc32_combine(self._crc_before(item, start), crc, stop - start) if start else crc
            )
            memory[end : end + len(tail)] = tail
            for offset in crc_at:
                _put_crc(memory, end + offset, crc)
        memory[block.used : block.length] = bytes(block.length - block.used)

    def cancel(self) -> None:
        with self._changed:
            self._cancelled = True
            self._changed.notify_all()

    def _crc_before(self, item: int, end: int) -> int:
        crc = position = 0
        with self._changed:
            pieces = self._split.setdefault(item, {})
            while position < end:
                while position not in pieces:
                    if self._cancelled:
                        raise InterruptedError("the save was cancelled")
                    self._changed.wait()
                stop, piece_crc = pieces.pop(position)
                crc, position = crc32_combine(crc, piece_crc, stop - position), stop
        return crc
