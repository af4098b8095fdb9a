"""A finalizer whose work on storage is done in the background, while training goes on."""

import concurrent.futures
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from ..timing.timed_save import TimedSave
from ..util.threads import in_thread
from .running import LONGEST_TURN_S

Task = Callable[[], object]


class DeferredFinalizer:
    """All ranks must have one at the same place among their finalizers, also those with nothing to do.

    `prepare` runs on the calling thread, and returns this rank's tasks. One background thread runs them
    in order, and stops at the first that fails. Each task must give up by itself on storage that hangs.
    """

    def __init__(self, prepare: Callable[[], Sequence[Task]], timed: TimedSave) -> None:
        self._prepare, self._timed = prepare, timed
        self._has_begun = False
        self._work: Future[None] | None = None

    def advance(self, *, blocking: bool) -> bool:
        """Return whether all ranks' tasks have ended. If one has failed, every rank raises."""
        if not self._has_begun:
            self._has_begun = True
            if tasks := self._prepare():
                self._work = in_thread(lambda: _run(tasks))
        ranks, seconds = self._timed.ranks, LONGEST_TURN_S if blocking else 0.0
        while True:
            work = self._work
            is_busy = bool(work and concurrent.futures.wait([work], seconds).not_done)
            error = work.exception() if work and not is_busy else None
            (any_is_busy,) = ranks.agree(error, is_busy, doing=f"finalizing {self._timed.path}")
            if not (any_is_busy and blocking):
                return not any_is_busy

    def __call__(self) -> None:
        """For a queue that only calls its finalizers."""
        self.advance(blocking=True)

    def settle(self) -> None:
        """Wait for tasks that have begun, which would otherwise meet the next save's. Not collective."""
        if self._work:
            # A local step's tasks may be waiting for a dead rank, and no later save uses its directory.
            is_local, timeout = self._timed.local_copies is not None, self._timed.config.timeout
            concurrent.futures.wait([self._work], min(timeout, LONGEST_TURN_S) if is_local else timeout)


def _run(tasks: Sequence[Task]) -> None:
    for task in tasks:
        task()
