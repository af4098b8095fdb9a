"""The one reader of stored items: it groups them into reads, checks them, and names what is damaged.

It owns no thread and no memory. Its callers choose which thread reads what, and what becomes of the values:
`unpacker.py` for a load, `integrity/scan.py` in a file's order, and `integrity/values.py` in a tensor's.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import DamagedCheckpointError
from ..format.archive import Archive, RawTensor, RunningCrc, Templates, compare_shape, in_memory
from ..format.index import Extent
from ..stores.base import Input, Store

# Reading through a gap of this size is cheaper than another request.
MAX_GAP_BYTES = 64 << 10
_MAX_SINGLE_READ_BYTES = 4 << 20

# An intact item is one contiguous tensor, any other archive, or None for bytes that are no archive.
Parsed = RawTensor | Archive | None


@dataclass(slots=True)
class Request:
    """One stored item: a tensor of `shape`, or a pickled object if that is None.

    A load copies the item into `targets`, where it overlaps them. Each is a plain tensor with the position of
    its first element relative to the item, or None if it matches the item. `deliver` gets the whole item, on
    the calling thread.
    """

    key: str
    extent: Extent
    shape: tuple[int, ...] | None
    targets: list[tuple[torch.Tensor, tuple[int, ...] | None]] = field(default_factory=list)
    deliver: Callable[[Any], None] | None = None
    is_archive: bool = True
    crc: int | None = None  # of bytes that are no archive, if it is known
    dtype: torch.dtype | None = None  # that the index gives a tensor, which spares a look at its container


def batches(
    requests: Iterable[Request], max_bytes: int, max_gap: int = MAX_GAP_BYTES
) -> Iterator[list[Request]]:
    """Group one file's requests, which come in its order, into reads. One over `max_bytes` stays alone."""
    batch: list[Request] = []
    limit = end = 0
    for request in requests:
        _, offset, length, _ = request.extent
        if batch and (offset + length > limit or offset - end > max_gap):
            yield batch
            batch = []
        if not batch:
            limit = offset + max_bytes if length <= max_bytes else -1
        batch.append(request)
        end = offset + length
    if batch:
        yield batch


def bounds(batch: Sequence[Request]) -> tuple[int, int]:
    return batch[0].extent.offset, max(request.extent.offset + request.extent.length for request in batch)


class CheckedReader:
    """Any number of threads may use it at once.

    `on_unchecked` gets each archive that was saved without CRCs. Damage raises an error that names the item
    and its file, unless there is an `on_damage`. That gets the reason instead, and the other items go on.
    """

    def __init__(
        self,
        store: Store,
        on_unchecked: Callable[[Request], object] | None = None,
        on_damage: Callable[[Request, str], object] | None = None,
    ) -> None:
        self._store, self._on_unchecked, self._on_damage = store, on_unchecked, on_damage
        self._templates = Templates()

    def report(self, request: Request, error: DamagedCheckpointError) -> None:
        if not self._on_damage:
            path = self._store.path_of(request.extent.file)
            raise DamagedCheckpointError(f"{request.key} in {path} is damaged: {error}") from error
        self._on_damage(request, str(error))

    @contextlib.contextmanager
    def naming(self, request: Request) -> Iterator[None]:
        """Report the damage that the body meets as that of `request`."""
        try:
            yield
        except DamagedCheckpointError as error:
            self.report(request, error)

    def check_batch(
        self, batch: Iterable[Request], block: memoryview, start: int
    ) -> Iterator[tuple[Request, memoryview, Parsed]]:
        """Yield each intact item with its bytes. `block` holds them all, and is the file's from `start`."""
        match = self._templates.match
        for request in batch:
            _, offset, length, _ = request.extent
            content = block[offset - start : offset - start + length]
            if request.shape is not None and (raw := match(content)) and raw.shape == request.shape:
                yield request, content, raw
                continue
            try:
                parsed = self._check_in_full(request, content)
            except DamagedCheckpointError as error:
                self.report(request, error)
            else:
                yield request, content, parsed

    def check_alone(self, file: Input, request: Request) -> Archive:
        """Check an archive of any size on this thread, in bounded memory. Call it inside `naming`."""
        _, offset, length, _ = request.extent
        is_small = length <= _MAX_SINGLE_READ_BYTES
        archive = in_memory(file.read(offset, length)) if is_small else file.archive(offset, length)
        self._tensor_in(archive, request)
        archive.check()
        return archive

    def parse_edges(self, file: Input, request: Request) -> tuple[Archive, RawTensor | None]:
        """Begin an archive that is read in pieces, which go to its `running_crc`. Call it inside `naming`."""
        archive = file.archive(request.extent.offset, request.extent.length)
        return archive, self._tensor_in(archive, request)

    def _check_in_full(self, request: Request, content: memoryview) -> Parsed:
        if not request.is_archive:
            if request.crc is not None:
                RunningCrc(len(content), request.crc).add(0, content)
            return None
        raw = self._tensor_in(archive := in_memory(content), request)
        archive.check()
        if raw and archive.has_crcs:
            self._templates.learn(content, raw)
        return raw or archive

    def _tensor_in(self, archive: Archive, request: Request) -> RawTensor | None:
        if not archive.has_crcs and self._on_unchecked:
            self._on_unchecked(request)
        if request.shape is None or not (raw := archive.raw_tensor()):
            return None
        compare_shape(raw.shape, request.shape)
        return raw
