"""Passes blocks around a ring of ranks. A rank talks to two others, however many there are."""

import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .ranks import Ranks

_TAG = 0xFC  # On gloo, it keeps these messages apart from the trainer's own.


class Ring:
    """`members` are ranks of `ranks`, with this one among them. All must use the same kind of `device`."""

    def __init__(self, ranks: Ranks, members: Sequence[int], device: torch.device) -> None:
        self.size, self.position = len(members), members.index(ranks.rank)
        self.broken: dict[int, RuntimeError] = {}  # why, by the neighbour's rank in the job
        self._group, self._device = ranks.group, device
        self._next = ranks.in_job(members[(self.position + 1) % self.size])
        self._previous = ranks.in_job(members[self.position - 1])

    def pass_along(self, outgoing: memoryview | None, incoming: memoryview | None) -> bool:
        """Send one block and fill another. Return whether that has arrived.

        On gloo, a link that breaks is noted and skipped from then on, so that the other neighbour can finish.
        """
        if self._device.type == "cpu":
            self._on_host(outgoing, incoming)
        else:
            self._on_device(outgoing, incoming)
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

    def _on_device(self, outgoing: memoryview | None, incoming: memoryview | None) -> None:
        """One batch uses the group's own communicator, where single calls would make one for each pair."""
        batch = []
        if outgoing is not None:
            batch.append(
                dist.P2POp(dist.isend, _as_tensor(outgoing).to(self._device), self._next, self._group)
            )
        if incoming is not None:
            arriving = torch.empty(len(incoming), dtype=torch.uint8, device=self._device)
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
