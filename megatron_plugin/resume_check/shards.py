"""Compares a rank's shards with a DCP directory.

A stored shard that lies wholly inside a live one is compared by its CRC. Any other is read.
"""

import io
import math
import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..engine.read_job import ReadJob
from ..engine.reader import Request
from ..errors import LoadError
from ..format import tensors
from ..format.index import Chunk, Extent, Index, TensorEntry, parse_index
from ..format.metadata import METADATA
from ..stores import Store
from .checksums import Threads, crcs_of, split
from .findings import Findings, Problem
from .parts import Load
from .stored_crcs import StoredCrcs
from .values import plain_values

_SCRATCH_BYTES = 96 << 20


class Shard(NamedTuple):
    key: str
    data: torch.Tensor
    box: tensors.Box  # Its sizes may have more axes than `data`.
    shape: tuple[int, ...] | None  # That of the whole tensor, or None if its padding may change.
    is_padding: bool = False  # Its values mean nothing.


class _Overlap(NamedTuple):
    """The live values of `box`, which lies inside `chunk`."""

    key: str
    live: torch.Tensor
    box: tensors.Box
    chunk: Chunk


@dataclass
class ShardedPart:
    path: str
    shards: list[Shard]
    objects: dict[str, Any] = field(default_factory=dict)  # DCP has pickled each under its key.
    required: Collection[str] = ()  # This rank must hold these keys, whatever the others hold.
    prefix: str = ""  # It tells a step's several directories apart in messages.

    def compare(self, load: Load, findings: Findings) -> None:
        store, keys = load.store(self.path), {shard.key for shard in self.shards}
        index = parse_index(store.read_metadata(), store.path_of(METADATA))
        if index.transformed:
            raise LoadError(f"{store.path} was saved with a DCP extension")
        if load.ranks.is_first:
            for key, entry in index.tensors.items():
                findings.saved[self.prefix + key] = sum(math.prod(c.sizes) for c in entry.chunks.values())
        for key in self.required:
            if key in index.tensors and key not in keys:
                findings.note(self.prefix + key, Problem.MISSING)
        _Comparison(load, store, findings, self.prefix).run(self.shards, index)
        self._compare_objects(load, store, index, findings)

    def _compare_objects(self, load: Load, store: Store, index: Index, findings: Findings) -> None:
        def request(key: str, live: dict[str, object]) -> Request:
            def deliver(content: memoryview) -> None:
                # The load has unpickled these very bytes in the same way.
                saved = torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)
                findings.compare_values(live, plain_values(saved, self.prefix + key))

            return Request(key, index.objects[key], None, deliver=deliver)

        requests = [
            request(key, live)
            for key, value in self.objects.items()
            if key in index.objects and (live := plain_values(value, self.prefix + key))
        ]
        if requests:
            ReadJob(load.resources, store, shared=True).run(requests)


class _Comparison:
    def __init__(self, load: Load, store: Store, findings: Findings, prefix: str) -> None:
        self._load, self._store, self._findings, self._prefix = load, store, findings, prefix
        self._threads = Threads(load.resources, store.storage())
        self._stored = StoredCrcs(store, self._threads)

    def run(self, shards: list[Shard], index: Index) -> None:
        for batch in _batches(shards):
            by_crc, by_values = list[_Overlap](), list[_Overlap]()
            for shard in batch:
                if not (entry := index.tensors.get(shard.key)):
                    self._findings.unsaved.add(self._prefix + shard.key)
                    continue
                for overlap in self._overlaps(shard, entry):
                    is_whole = overlap.box == overlap.chunk[:2] and overlap.live.dtype == entry.dtype
                    (by_crc if is_whole else by_values).append(overlap)
            by_values += self._compare_crcs(by_crc)
            self._compare_values(by_values)

    def _overlaps(self, shard: Shard, entry: TensorEntry) -> Iterator[_Overlap]:
        name, findings, data = self._prefix + shard.key, self._findings, shard.data
        held, whole = findings.held.setdefault(name, set()), ((0,) * len(entry.shape), entry.shape)
        # A job that takes only weights may well train them in another precision.
        is_cast = data.dtype != entry.dtype and self._load.continues
        if is_cast or shard.shape not in (None, entry.shape) or len(shard.box[1]) != len(entry.shape):
            live = f"{data.dtype} {list(shard.shape or data.shape)}"
            findings.note(name, Problem.OTHER_TYPE, f"is {live}, was {entry.dtype} {list(entry.shape)}")
            held.add(whole)
            return
        held.add(whole if shard.shape is None else shard.box)
        if shard.is_padding or not data.numel():
            return
        if data.is_meta or tensors.kind_of(data) is tensors.Kind.OPAQUE:
            findings.skipped.add(name)
            return
        data = tensors.plain(data).detach()
        data = data if data.shape == shard.box[1] else data.reshape(shard.box[1])
        if (exact := entry.chunks.get(shard.box[0])) and exact.sizes == shard.box[1]:
            yield _Overlap(shard.key, data, shard.box, exact)
            return
        for chunk in entry.chunks.values():
            if box := tensors.overlap(shard.box, chunk[:2]):
                yield _Overlap(shard.key, tensors.narrow(data, box, shard.box[0]), box, chunk)

    def _compare_crcs(self, overlaps: list[_Overlap]) -> list[_Overlap]:
        """Return those for which the checkpoint has no usable CRC."""
        live = crcs_of([overlap.live for overlap in overlaps], self._threads)
        saved = self._stored.read([overlap.chunk for overlap in overlaps], live)
        for overlap, ours, theirs in zip(overlaps, live, saved, strict=True):
            if theirs not in (ours, None):
                self._findings.note(self._prefix + overlap.key, Problem.DIFFERS)
        return [overlap for overlap, crc in zip(overlaps, saved, strict=True) if crc is None]

    def _compare_values(self, overlaps: list[_Overlap]) -> None:
        batch, size = list[_Overlap](), 0
        for key, live, (offsets, _), chunk in sorted(overlaps, key=lambda overlap: overlap.chunk.extent):
            for box in split(live, _SCRATCH_BYTES):
                piece = tensors.narrow(live, box)
                if size + piece.nbytes > _SCRATCH_BYTES:
                    self._read_and_compare(batch)
                    batch, size = [], 0
                batch.append(_Overlap(key, piece, (tuple(map(operator.add, offsets, box[0])), box[1]), chunk))
                size += piece.nbytes
        if batch:
            self._read_and_compare(batch)

    def _read_and_compare(self, batch: list[_Overlap]) -> None:
        requests: dict[Extent, Request] = {}
        saved = [torch.empty(overlap.box[1], dtype=overlap.live.dtype, device="cpu") for overlap in batch]
        for (key, _, box, chunk), target in zip(batch, saved, strict=True):
            origin = None if box == chunk[:2] else tuple(map(operator.sub, box[0], chunk.offsets))
            request = requests.setdefault(
                chunk.extent, Request(key, chunk.extent, chunk.sizes, dtype=target.dtype)
            )
            request.targets.append((target, origin))
        (job := ReadJob(self._load.resources, self._store, shared=True)).run(list(requests.values()))
        self._findings.bytes_read += job.nbytes
        live = crcs_of([overlap.live for overlap in batch], self._threads)
        for overlap, ours, theirs in zip(batch, live, crcs_of(saved, self._threads), strict=True):
            if ours != theirs:
                self._findings.note(self._prefix + overlap.key, Problem.DIFFERS)


def _batches(shards: list[Shard]) -> Iterator[list[Shard]]:
    """A quantized shard is compared as a dequantized copy, so only a few of those come at a time."""
    batch, size = list[Shard](), 0
    for shard in shards:
        batch.append(shard)
        if tensors.kind_of(shard.data) is tensors.Kind.QUANTIZED:
            size += shard.data.numel() * shard.data.dtype.itemsize
        if size > _SCRATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch
