"""Passes blocks around a ring of ranks. A rank talks to two others, however many there are."""

import time
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .ranks import Ranks

_TAG = 0xFC  # On gloo, it keeps these messages apart from the trainer's own.


class Seat(NamedTuple):
    """A rank's place in a ring. Its neighbours are ranks of the process group."""

    size: int
    position: int
    previous: int
    next: int


def connect(ranks: Ranks, buffers: torch.Tensor | None) -> None:
    """All ranks must take part in a group's first call of NCCL, and not all may have a seat in a ring."""
    if buffers is not None:
        dist.all_reduce(buffers[0, :1], group=ranks.group)


class Ring:
    """On NCCL, blocks go through the two rows of `buffers`, so that no step can run out of GPU memory."""

    def __init__(self, ranks: Ranks, seat: Seat, buffers: torch.Tensor | None) -> None:
        self.size, self.position = seat.size, seat.position
        self.broken: dict[int, RuntimeError] = {}  # why, by the neighbour's rank in the job
        self._group, self._buffers = ranks.group, buffers
        self._previous, self._next = ranks.in_job(seat.previous), ranks.in_job(seat.next)

    def pass_along(self, outgoing: memoryview | None, incoming: memoryview | None) -> bool:
        """Send one block and fill another. Return whether that has arrived.

        On gloo, a link that breaks is noted and skipped from then on, so that the other neighbour can finish.
        """
        if self._buffers is None:
            self._on_host(outgoing, incoming)
        else:
            self._on_device(outgoing, incoming, self._buffers)
        return self._previous not in self.broken

    def _on_host(self, outgoing: memoryview | None, incoming: memoryview | None) -> None:
        started: list[tuple[int, Any]] = []
        for start, block, peer in (
            (dist.irecv, incoming, self._previous),
            (dist.isend, outgoing, self._next),
        ):
            if block is not None and peer not in self.broken:
                try:
                    started.append((peer, start(_as_tensor(block), peer, self._group, _TAG)))
                except RuntimeError as error:
                    self.broken[peer] = error
        for peer, work in started:
            try:
                work.wait()
            except RuntimeError as error:
                self.broken[peer] = error

    def _on_device(
        self, outgoing: memoryview | None, incoming: memoryview | None, rows: torch.Tensor
    ) -> None:
        """One batch uses the group's own communicator, where single calls would make one for each pair."""
        batch = []
        if outgoing is not None:
            leaving = rows[0, : len(outgoing)].copy_(_as_tensor(outgoing))
            batch.append(dist.P2POp(dist.isend, leaving, self._next, self._group))
        if incoming is not None:
            arriving = rows[1, : len(incoming)]
            batch.append(dist.P2POp(dist.irecv, arriving, self._previous, self._group))
        started = time.monotonic()
        for work in dist.batch_isend_irecv(batch) if batch else ():
            while not work.is_completed():  # A hang in the copy below could not be interrupted.
                time.sleep(min(0.01, (time.monotonic() - started) / 16))
            work.wait()
        if incoming is not None:
            _as_tensor(incoming).copy_(arriving)


def _as_tensor(block: memoryview) -> torch.Tensor:
    return torch.frombuffer(block, dtype=torch.uint8)
