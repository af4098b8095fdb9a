"""The first rank's answers to ranks that each want a small part of a large index."""

import bisect
import operator
from typing import Any

from ..format.index import Chunk, Extent, Index, TensorEntry
from ..format.tensors import Box, overlap

Wishes = dict[str, list[Box] | None]  # for each key, the boxes that a rank wants, or None for all of it
# Plain tuples pickle several times as fast as named ones.
Part = tuple[list[tuple[Any, ...]], list[tuple[Any, ...]], str | None]


class Lookup:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._sorted: dict[str, _SortedChunks] = {}

    def part_for(self, wishes: Wishes) -> Part:
        """A key that the checkpoint lacks is left out. Each tensor keeps the order of its chunks."""
        index, tensors = self._index, []
        for key, boxes in wishes.items():
            if entry := index.tensors.get(key):
                chunks = self._chunks(key, entry, boxes)
                tensors.append((key, entry.dtype, entry.shape, [(*c[:2], *c.extent[:3]) for c in chunks]))
        return (
            tensors,
            [(key, *index.objects[key][:3]) for key in wishes if key in index.objects],
            index.save_id,
        )

    def _chunks(self, key: str, entry: TensorEntry, boxes: list[Box] | None) -> list[Chunk]:
        if boxes is None or len(entry.chunks) == 1 or any(len(box[0]) != len(entry.shape) for box in boxes):
            return list(entry.chunks.values())
        if len(boxes) == 1 and (exact := entry.chunks.get(boxes[0][0])) and exact.sizes == boxes[0][1]:
            return [exact]
        if key not in self._sorted:
            self._sorted[key] = _SortedChunks(entry)
        return self._sorted[key].touching(boxes)


class _SortedChunks:
    """Sorted along the axis that tells them apart best, so that a lookup need not try them all."""

    def __init__(self, entry: TensorEntry) -> None:
        self._chunks = list(entry.chunks.values())
        axes = range(len(entry.shape))
        self._axis = axis = max(axes, key=lambda axis: len({corner[axis] for corner in entry.chunks}))
        self._starts = sorted((chunk.offsets[axis], number) for number, chunk in enumerate(self._chunks))
        self._longest = max(chunk.sizes[axis] for chunk in self._chunks)

    def touching(self, boxes: list[Box]) -> list[Chunk]:
        numbers, start_of = set[int](), operator.itemgetter(0)
        for box in boxes:
            start, size = box[0][self._axis], box[1][self._axis]
            first = bisect.bisect_left(self._starts, start - self._longest, key=start_of)
            last = bisect.bisect_right(self._starts, start + size, key=start_of)
            for _, number in self._starts[first:last]:
                if (chunk := self._chunks[number])[:2] == box or overlap(box, chunk[:2]):
                    numbers.add(number)
        return [self._chunks[number] for number in sorted(numbers)]


def index_of(part: Part) -> Index:
    """It knows nothing of the files' lengths."""
    tensors, objects, save_id = part
    entries = {
        key: TensorEntry(dtype, shape, {at: Chunk(at, sizes, Extent(*place)) for at, sizes, *place in chunks})
        for key, dtype, shape, chunks in tensors
    }
    return Index(entries, {key: Extent(*place) for key, *place in objects}, {}, save_id, transformed=False)
