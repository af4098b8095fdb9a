"""The thread on which the first rank commits or undoes a save."""

import concurrent.futures
import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from ..util.threads import fulfil, in_thread
from .files import SaveFiles


class Committer:
    """One thread stages the commit, and then obeys the first verdict that it gets, and no other.

    So whatever interrupts the calling thread, and however often that asks again, the commit runs once.
    """

    def __init__(self, files: SaveFiles) -> None:
        self.staged: Future[None] = Future()
        self.ended: Future[bool] | None = None  # whether other ranks' files are not in this directory
        self._files = files
        self._verdicts: queue.SimpleQueue[Callable[[], bool]] = queue.SimpleQueue()

    def stage(self) -> None:
        def run() -> bool:
            fulfil(self.staged, self._files.stage, ())
            return self._verdicts.get()()

        self.ended = in_thread(run)

    def commit(self, crcs: Sequence[int]) -> None:
        self._verdicts.put(lambda: self._publish(crcs))

    def undo(self, seconds: float, *, with_data_files: bool) -> None:
        """This waits for `seconds` at most, and has no effect after `commit`."""
        self._verdicts.put(lambda: self._discard(with_data_files))
        ending: Future[Any] = self.ended or in_thread(self._files.release)
        concurrent.futures.wait([ending], seconds)

    def _publish(self, crcs: Sequence[int]) -> bool:
        try:
            self.staged.result()
            return self._files.publish(crcs)
        except BaseException:
            self._files.release()
            raise

    def _discard(self, with_data_files: bool) -> bool:
        self._files.discard(with_data_files=with_data_files)
        self._files.release()
        return False
