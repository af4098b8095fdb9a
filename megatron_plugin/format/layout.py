"""Places frames in files, and cuts the files into blocks that can be written in any order."""

import itertools
import mmap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32, crc32_combine

from .container import Frame

PAGE = max(mmap.PAGESIZE, 4096)
# A frame up to this share of a block is never split, at the price of a block's unused end.
_UNSPLIT_SHARE = 16


def round_up(nbytes: int, multiple: int = PAGE) -> int:
    return nbytes + -nbytes % multiple


def cut_at_multiples(start: int, stop: int, step: int) -> list[tuple[int, int]]:
    """`start:stop` in ranges that cross no multiple of `step`. An empty range stays one."""
    return list(itertools.pairwise([start, *range(round_up(start + 1, step), stop, step), stop]))


class Piece(NamedTuple):
    """Bytes `start:stop` of one frame's payload, at offset `at` in a block.

    The head comes right before a piece that starts the payload, and the tail right after one that ends it.
    """

    item: int
    start: int
    stop: int
    at: int


@dataclass(eq=False)
class Block:
    """One write: `used` bytes, zero-filled to a page, at `offset` in a file."""

    file: int
    offset: int
    used: int = 0
    pieces: list[Piece] = field(default_factory=list)

    @property
    def length(self) -> int:
        return round_up(self.used)


@dataclass(frozen=True)
class Layout:
    frames: Sequence[Frame]
    places: list[tuple[int, int]]  # each frame's file and offset
    blocks: list[Block]  # the files take turns, and each one's blocks are in order
    file_sizes: list[int]

    @property
    def nbytes(self) -> int:
        return sum(self.file_sizes)


class FileEnding(NamedTuple):
    """What is put into a file once its blocks are written. The file ends with it."""

    offset: int
    content: bytes = b""


def total_length(frames: Sequence[Frame]) -> int:
    return sum(frame.length for frame in frames)


def lay_out(frames: Sequence[Frame], files: int, block_size: int) -> Layout:
    """Spread `frames`, in order, over at most `files` files of about equal size."""
    if not frames:  # Torch's writer gives such a rank an empty file too.
        return Layout(frames, [], [], [0])
    total, passed = max(total_length(frames), 1), 0
    runs: dict[int, list[int]] = {}
    for item, frame in enumerate(frames):
        runs.setdefault(min((passed + frame.length // 2) * files // total, files - 1), []).append(item)
        passed += frame.length
    places: list[tuple[int, int]] = []
    per_file = [_cut(frames, items, file, block_size, places) for file, items in enumerate(runs.values())]
    blocks = [block for turn in itertools.zip_longest(*per_file) for block in turn if block]
    return Layout(frames, places, blocks, [run[-1].offset + run[-1].length for run in per_file])


def lay_out_gapless(frames: Sequence[Frame], block_size: int) -> Layout:
    """One file of bare payloads, with nothing between them. Its last block is zero-filled like any other."""
    blocks, places, position = list[Block](), [], 0
    for item, frame in enumerate(frames):
        places.append((0, position))
        start = 0
        while start < frame.nbytes:
            if not position % block_size:
                blocks.append(Block(0, position))
            block = blocks[-1]
            stop = min(frame.nbytes, start + block_size - block.used)
            block.pieces.append(Piece(item, start, stop, block.used))
            block.used += stop - start
            position, start = position + stop - start, stop
    return Layout(frames, places, blocks, [round_up(position)])


def file_crc(layout: Layout, crcs: Sequence[int], ending: FileEnding) -> int:
    """The CRC-32 of a layout's one file, from those of its payloads."""
    crc = position = 0
    for (_, offset), frame, payload_crc in zip(layout.places, layout.frames, crcs, strict=True):
        tail = bytearray(frame.tail)
        for at in frame.crc_at:
            tail[at : at + 4] = payload_crc.to_bytes(4, "little")
        crc = crc32(bytes(offset - position) + frame.head, crc)
        crc = crc32(tail, crc32_combine(crc, payload_crc, frame.nbytes))
        position = offset + len(frame.head) + frame.nbytes + len(tail)
    return crc32(bytes(ending.offset - position) + ending.content, crc)


def _cut(
    frames: Sequence[Frame], items: list[int], file: int, block_size: int, places: list[tuple[int, int]]
) -> list[Block]:
    blocks = [block := Block(file, 0)]
    for item in items:
        head, nbytes, tail = len(frames[item].head), frames[item].nbytes, len(frames[item].tail)
        whole, room = head + nbytes + tail, block_size - block.used
        if whole > room and (whole <= block_size // _UNSPLIT_SHARE or room < head + 2 * PAGE):
            blocks.append(block := Block(file, block.offset + block.length))
        places.append((file, block.offset + block.used))
        start, at = 0, block.used + head
        while at + nbytes - start + tail > block_size:
            # Cut on a page, and early enough to leave payload for the block that holds the tail.
            end = min(block_size, (at + nbytes - start - 1) // PAGE * PAGE)
            block.pieces.append(Piece(item, start, start + end - at, at))
            block.used, start, at = end, start + end - at, 0
            blocks.append(block := Block(file, block.offset + end))
        block.pieces.append(Piece(item, start, nbytes, at))
        block.used = at + nbytes - start + tail
    return blocks
