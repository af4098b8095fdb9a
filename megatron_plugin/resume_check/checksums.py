"""The CRC-32 of live tensors, as a save would compute it, in bounded memory."""

import collections
import concurrent.futures
import ctypes
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch
from zlib_ng.zlib_ng import crc32, crc32_combine

from ..engine.resources import IoResources
from ..errors import LoadError
from ..format import tensors
from ..stores.base import Storage

T = TypeVar("T")

_PIECE_BYTES = 8 << 20
_TASKS_IN_FLIGHT = 6  # Each holds copies of less than two pieces.

Piece = tuple[int, torch.Tensor]  # The tensor's number, and a contiguous run of its elements on the host.


class Threads:
    """Runs tasks on the threads that load and save. A task that hangs raises after the timeout."""

    def __init__(self, resources: IoResources, storage: Storage) -> None:
        self.resources, self._workers = resources, resources.workers(storage)

    def submit(self, task: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._workers.submit(task, *arguments)

    def result(self, future: Future[T]) -> T:
        if not concurrent.futures.wait([future], self.resources.config.timeout).done:
            self.resources.abandon()  # The next save must not queue behind it.
            raise LoadError("no progress within the timeout")
        return future.result()

    def map(self, task: Callable[[Any], T], arguments: Sequence[Any]) -> list[T]:
        futures = [self.submit(task, argument) for argument in arguments]
        try:
            return list(map(self.result, futures))
        finally:
            for future in futures:
                future.cancel()


def crcs_of(sources: Sequence[torch.Tensor], threads: Threads) -> list[int]:
    """The calling thread copies what is not contiguous on the host, and the others read the rest in place."""
    crcs, running = [0] * len(sources), collections.deque[Future[list[tuple[int, int, int]]]]()

    def drain(keep: int) -> None:
        while len(running) > keep:
            for number, crc, nbytes in threads.result(running.popleft()):
                crcs[number] = crc32_combine(crcs[number], crc, nbytes)

    batch, size = list[Piece](), 0
    for number, source in enumerate(sources):
        for piece in _pieces(source, threads.resources):
            batch.append((number, piece))
            if (size := size + piece.nbytes) >= _PIECE_BYTES:
                running.append(threads.submit(_checksum, batch))
                batch, size = [], 0
                drain(_TASKS_IN_FLIGHT)
    running.append(threads.submit(_checksum, batch))
    drain(0)
    return crcs


def split(tensor: torch.Tensor, max_bytes: int) -> Iterator[tensors.Box]:
    """Yield boxes that hold the tensor's elements in order."""
    shape, count, step = tuple(tensor.shape), tensor.numel(), max(1, max_bytes // tensor.dtype.itemsize)
    for start in range(0, count, step):
        yield from tensors.boxes(shape, start, min(count, start + step))


def _pieces(source: torch.Tensor, resources: IoResources) -> Iterator[torch.Tensor]:
    is_readable = resources.device.is_host(source) and source.is_contiguous()
    if is_readable and not (source.is_conj() or source.is_neg()):
        if source.nbytes > _PIECE_BYTES:
            yield from source.view(-1).split(_PIECE_BYTES // source.dtype.itemsize)
        elif source.nbytes:
            yield source
        return
    for box in split(source, _PIECE_BYTES):
        copy = torch.empty(box[1], dtype=source.dtype, device="cpu")
        resources.device.copy([copy], [tensors.narrow(source, box)])()
        yield copy


def _checksum(batch: list[Piece]) -> list[tuple[int, int, int]]:
    # `numpy()` would forbid resizing the storage from then on, which FSDP does at every step.
    return [
        (number, crc32((ctypes.c_char * piece.nbytes).from_address(piece.data_ptr())), piece.nbytes)
        for number, piece in batch
    ]
