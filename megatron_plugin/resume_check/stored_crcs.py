"""Reads the CRC-32 that a DCP checkpoint holds for each shard, and none of the shard's values."""

import contextlib
import functools
import itertools
from collections.abc import Sequence

from ..format.archive import Archive
from ..format.container import DESCRIPTOR_MAGIC
from ..format.index import Chunk
from ..stores.base import Input, Store
from .checksums import Threads

_CHUNKS_PER_TASK = 64


class StoredCrcs:
    def __init__(self, store: Store, threads: Threads) -> None:
        self._store, self._threads = store, threads
        # Containers of one length and shape nearly always have their descriptor in the same place.
        self._descriptors: dict[object, int] = {}

    def read(self, chunks: Sequence[Chunk], expected: Sequence[int]) -> list[int | None]:
        """None stands for a container that has no CRC, or is not one contiguous tensor.

        A CRC that is not the `expected` one never rests on a guess of its place.
        """
        order = sorted(range(len(chunks)), key=lambda number: chunks[number].extent)
        tasks = []
        for _, group in itertools.groupby(order, lambda number: chunks[number].extent.file):
            pairs = [(chunks[number], expected[number]) for number in group]
            tasks += [pairs[at : at + _CHUNKS_PER_TASK] for at in range(0, len(pairs), _CHUNKS_PER_TASK)]
        crcs = itertools.chain.from_iterable(self._threads.map(self._read_some, tasks))
        return [crc for _, crc in sorted(zip(order, crcs, strict=True))]

    def _read_some(self, pairs: list[tuple[Chunk, int]]) -> list[int | None]:
        # An uncached file has no read-ahead, which would fetch the values around each descriptor.
        with contextlib.closing(self._store.open(pairs[0][0].extent.file, uncached=True)) as file:
            return list(itertools.starmap(functools.partial(self._read_one, file), pairs))

    def _read_one(self, file: Input, chunk: Chunk, expected: int) -> int | None:
        _, offset, length, _ = chunk.extent
        at = self._descriptors.get((length, chunk.sizes))
        if at and bytes(file.read(offset + at, 8)) == DESCRIPTOR_MAGIC + expected.to_bytes(4, "little"):
            return expected
        archive = Archive(lambda start, count: file.read(offset + start, count), length)
        if not (archive.has_crcs and (raw := archive.raw_tensor()) and raw.shape == chunk.sizes):
            return None
        self._descriptors[length, chunk.sizes] = raw.data.offset + raw.data.nbytes
        return raw.data.crc
