"""The thread on which the first rank commits or undoes a save."""

import concurrent.futures
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from ..util.threads import fulfil, in_thread
from .files import SaveFiles


class Committer:
    """One thread stages the commit, and then obeys the first verdict that it gets, and no other.

    So whatever interrupts the calling thread, and however often that asks again, the commit runs once.
    """

    def __init__(self, files: SaveFiles, after_commit: Callable[[], object] | None = None) -> None:
        self.staged: Future[None] = Future()
        self.ended: Future[bool] | None = None  # whether other ranks' files are not in this directory
        self.is_published, self.publish_s = False, 0.0
        self._files, self._after_commit, self._is_served = files, after_commit, threading.Lock()
        self._verdicts: queue.SimpleQueue[Callable[[], bool]] = queue.SimpleQueue()

    def stage(self) -> None:
        self.ended = Future()  # This comes first, so that `undo` never overlooks a thread that has started.
        in_thread(self._serve)

    def commit(self, crcs: Sequence[int]) -> None:
        self._verdicts.put(lambda: self._publish(crcs))

    def undo(self, seconds: float, *, with_data_files: bool) -> None:
        """This waits for `seconds` at most, and has no effect after `commit`."""
        self._verdicts.put(lambda: self._discard(with_data_files))
        if self.ended:
            in_thread(self._serve)  # An interrupt may have kept `stage` from doing so.
        ending: Future[Any] = self.ended or in_thread(self._files.release)
        concurrent.futures.wait([ending], seconds)

    def _serve(self) -> None:
        """Only the first call does anything."""

        def run() -> bool:
            fulfil(self.staged, self._files.stage, ())
            return self._verdicts.get()()

        if self.ended and self._is_served.acquire(blocking=False):
            fulfil(self.ended, run, ())

    def _publish(self, crcs: Sequence[int]) -> bool:
        started = time.monotonic()
        try:
            self.staged.result()
            lacks_files = self._files.publish(crcs)
        except BaseException:
            self._files.release()
            raise
        self.is_published, self.publish_s = True, time.monotonic() - started
        if self._after_commit:
            self._after_commit()
        return lacks_files

    def _discard(self, with_data_files: bool) -> bool:
        self._files.discard(with_data_files=with_data_files)
        self._files.release()
        return False
