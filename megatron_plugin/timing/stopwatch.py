"""Times one save on one rank, and joins all ranks' times into a record."""

import contextlib
import functools
import socket
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

import megatron_plugin

from ..distributed.ranks import Ranks
from .record import LoadRecord, SaveRecord

if TYPE_CHECKING:
    from ..engine.write_job import WriteJob

_BACKENDS = ("direct", "buffered", "object", "stock")
# A host name travels as numbers, so that nothing is pickled.
_HOST = struct.Struct("16I")


@dataclass
class Phases:
    """What a writer tells of one rank's part in a save."""

    backend: str = "stock"
    wait_s: float = 0.0
    plan_s: float = 0.0
    stage_s: float = 0.0
    write_s: float = 0.0
    commit_s: float = 0.0
    bytes: int = 0
    written_at: float | None = None  # time.monotonic() when this rank's data was durable

    def note_no_file(self) -> None:
        """Our writer runs, but perhaps not on this rank. The record names the slowest backend of any rank."""
        if self.written_at is None:
            self.backend, self.written_at = _BACKENDS[0], time.monotonic()

    def note(self, job: "WriteJob") -> None:
        """Add the figures of a finished job. A step may have several, whose writes overlap."""
        began_at = job.finished_at - job.write_s
        self.write_s += max(0.0, job.finished_at - max(began_at, self.written_at or began_at))
        self.backend, self.written_at = job.backend, max(job.finished_at, self.written_at or 0.0)
        self.bytes += job.snapshot.layout.nbytes
        self.stage_s += job.snapshot.stage_s
        self.wait_s += job.snapshot.wait_s


class Stopwatch:
    """Starts when it is made. Only time inside `blocking()` counts as blocked."""

    _blocked_so_far_s = 0.0

    def __init__(self) -> None:
        self.asynchronous = False
        self.phases = Phases()
        self.started_at = time.monotonic()
        self._blocked_s = 0.0
        self._blocking_since: float | None = None
        self._durable_at: float | None = None

    @property
    def blocked_s(self) -> float:
        before, since = self._blocked_s, self._blocking_since  # another thread may be changing them
        return before + (time.monotonic() - since if since else 0.0)

    @contextlib.contextmanager
    def blocking(self) -> Iterator[None]:
        if self._blocking_since:
            yield
            return
        self._blocking_since = time.monotonic()
        try:
            yield
        finally:
            self._blocked_s, self._blocking_since = self.blocked_s, None

    def mark_durable(self) -> None:
        self._durable_at = self._durable_at or time.monotonic()

    def stop(self, step: int, path: str, ranks: Ranks) -> SaveRecord:
        """Collective. The clocks are read before anything else happens."""
        now, blocked_s, phases = time.monotonic(), self.blocked_s, self.phases
        durable_s = (self._durable_at or now) - self.started_at
        Stopwatch._blocked_so_far_s += blocked_s
        ours = phases.written_at is not None
        times = {
            "blocked_s": blocked_s,
            "durable_s": durable_s,
            "wait_s": phases.wait_s,
            "plan_s": phases.plan_s,
            "stage_s": phases.stage_s,
            # Another writer's phases are not known, so all of its time counts as writing.
            "write_s": phases.write_s or (0.0 if ours else durable_s),
            "commit_s": phases.commit_s,
            "overhead_pct": 100 * Stopwatch._blocked_so_far_s / (now - megatron_plugin._IMPORTED_AT),
        }
        written_s = phases.written_at - self.started_at if phases.written_at else durable_s
        host = _HOST.unpack(socket.gethostname().encode()[: _HOST.size].ljust(_HOST.size, b"\0"))
        row = [written_s, phases.bytes, _BACKENDS.index(phases.backend), *times.values(), *host]
        summary = functools.partial(_summary, list(times))
        figures = ranks.summarize(row, summary, doing=f"timing the save of {path}")
        return SaveRecord(step=step, path=path, asynchronous=self.asynchronous, **figures)


def _summary(times: list[str], rows: torch.Tensor) -> dict[str, Any]:
    slowest, nbytes = int(rows[:, 0].argmax()), int(rows[:, 1].sum())
    _, _, backend, *maxima = rows.amax(dim=0).tolist()
    longest = dict(zip(times, maxima, strict=False))
    slowest_host = _HOST.pack(*map(int, rows[slowest, 3 + len(times) :].tolist())).rstrip(b"\0")
    return {
        **longest,
        "bytes": nbytes,
        "throughput_gb_s": nbytes / 1e9 / longest["durable_s"],
        "slowest_rank": slowest,
        "rank_skew": float(rows[slowest, 0] / rows[:, 0].median().clamp(min=1e-9)),
        "slowest_host": slowest_host.decode(errors="replace"),
        "ranks": len(rows),
        "backend": _BACKENDS[int(backend)],
    }


def load_record(step: int, path: str, seconds: float, nbytes: int, ranks: Ranks) -> LoadRecord:
    """Collective, from each rank's own time and bytes."""
    rows = ranks.gather_rows([seconds, nbytes], doing=f"timing the load of {path}")
    seconds, nbytes = float(rows[:, 0].max()), int(rows[:, 1].sum())
    return LoadRecord(
        step=step, path=path, load_s=seconds, load_bytes=nbytes, load_throughput_gb_s=nbytes / 1e9 / seconds
    )
