"""One save, from the start of its stopwatch to its one record."""

import contextlib
import os
from collections.abc import Iterator

from .. import ranks
from ..config import FastCkptConfig
from ..errors import describe
from .record import FailureRecord, SaveRecord
from .reporter import reporter
from .stopwatch import Stopwatch


class TimedSave:
    """Do the save inside `blocking()`, in one or more parts, and then `conclude()` on every rank."""

    def __init__(
        self,
        step: int,
        path: str,
        config: FastCkptConfig,
        *,
        asynchronous: bool = False,
        run_directory: str | None = None,
    ) -> None:
        self.step, self.path, self.config = step, path, config
        self._run_directory = run_directory  # holds the log; by default the parent of `path`
        self.watch = Stopwatch(asynchronous=asynchronous)
        self.record: SaveRecord | None = None
        self.error: BaseException | None = None

    @contextlib.contextmanager
    def blocking(self) -> Iterator[None]:
        """Training stands still in here. An error is logged as this save's failure, and raised."""
        try:
            with self.watch.blocking():
                yield
        except BaseException as error:  # DCP's own errors are no Exceptions
            if not self.error:
                self.error = error
                failure = FailureRecord(step=self.step, path=self.path, error=describe(error))
                reporter.report(failure, self.config, self._run_directory)
                reporter.flush_before_failing()
            raise

    def conclude(self, *, alone: bool = False) -> SaveRecord:
        """Collective unless `alone`. Stops the clock, builds the record, and only then logs it."""
        if not self.record:
            phases = self.watch.phases
            if phases.written_at is None and not phases.bytes and ranks.rank() == 0:
                self.watch.mark_durable()
                phases.bytes = size_on_storage(self.path)  # another writer does not tell
            self.record = self.watch.stop(self.step, self.path, alone=alone)
            reporter.report(self.record, self.config, self._run_directory)
        return self.record

    def __call__(self) -> None:
        """So that it can be an async request's last finalizer."""
        self.conclude()


def size_on_storage(path: str) -> int:
    total = 0
    for file in [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names] or [
        path
    ]:
        with contextlib.suppress(OSError):
            total += os.path.getsize(file)
    return total
