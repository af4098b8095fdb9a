"""Notices what deserves an alert in a run's saves."""

import collections
import contextlib
import math
import os
import statistics
import time
from collections.abc import Iterator

from ..stores.free_space import free_bytes
from .record import Alert, SaveRecord, format_bytes

_QUIET_S = 1800.0  # between two alerts of one kind
_SLOW_FACTOR, _SLOW_MARGIN_S, _MIN_HISTORY = 3.0, 1.0, 3
_LAGGARD_SAVES, _LAGGARD_SKEW = 3, 1.5
_LAGGARD_MIN_BYTES = 16 << 20  # below this, a rank's time is noise, and the first rank's extra files


class Watch:
    def __init__(self) -> None:
        self._history: collections.deque[SaveRecord] = collections.deque(maxlen=1000)
        self._last_alerted: dict[str, float] = {}

    def alerts(self, record: SaveRecord) -> list[Alert]:
        if record.is_linked:  # it says nothing about how long a write takes
            return []
        found = [*self._slow(record), *self._laggard(record), *_low_space(record)]
        self._history.append(record)
        now = time.monotonic()
        due = [alert for alert in found if now - self._last_alerted.get(alert.title, -math.inf) >= _QUIET_S]
        self._last_alerted.update({alert.title: now for alert in due})
        return due

    def _slow(self, record: SaveRecord) -> Iterator[Alert]:
        if len(self._history) < _MIN_HISTORY:
            return
        # Not durable_s: for an async save that includes the wait for the next training step to end.
        for field, verb in (("blocked_s", "blocked training"), ("write_s", "wrote")):
            seconds = getattr(record, field)
            median = statistics.median(getattr(earlier, field) for earlier in self._history)
            if seconds > max(_SLOW_FACTOR * median, median + _SLOW_MARGIN_S):
                text = f"Step {record.step} {verb} for {seconds:.1f} s; the run's median is {median:.1f} s."
                yield Alert("Slow checkpoint save", text)
                return

    def _laggard(self, record: SaveRecord) -> Iterator[Alert]:
        recent = [*self._history, record][-_LAGGARD_SAVES:]
        lagged = [r for r in recent if r.slowest_rank == record.slowest_rank and r.rank_skew >= _LAGGARD_SKEW]
        if len(lagged) == _LAGGARD_SAVES and record.bytes >= _LAGGARD_MIN_BYTES:
            yield Alert(
                "One rank keeps finishing last",
                f"Rank {record.slowest_rank} on {record.slowest_host} was last in {_LAGGARD_SAVES} saves "
                f"in a row, and took {record.rank_skew:.1f} times the median rank at step {record.step}.",
            )


def _low_space(record: SaveRecord) -> Iterator[Alert]:
    directory = os.path.dirname(record.path) or "."
    with contextlib.suppress(OSError):
        if (free := free_bytes(directory)) is not None and free < 2 * record.bytes:
            text = f"{directory} has {format_bytes(free)} free; a save takes {format_bytes(record.bytes)}."
            yield Alert("Room for fewer than two more checkpoints", text)
