"""One save, from the start of its stopwatch to its one record."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from ..config import FastCkptConfig
from ..distributed.ranks import Ranks
from ..errors import FastCkptError, describe
from ..util.threads import within
from .record import Alert, Event, FailureRecord, LocalSaveRecord, SaveRecord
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
        ranks: Ranks | None = None,
        run_directory: str | None = None,
    ) -> None:
        self.step, self.path, self.config = step, path, config
        self.run_directory = run_directory  # holds the log; by default the parent of `path`
        self.watch = Stopwatch()
        self.ranks = ranks or Ranks()
        self.commits: list[Callable[[], object]] = []  # collective, and run once all data is written
        self.is_in_background = False  # whether another thread than training's concludes it
        self.follows: Future[Any] | None = None  # a save that a background thread must commit before it
        self.last_steps: list[Callable[[], object]] = []  # run once it is durable, while training waits
        self.final: list[Callable[[], object]] = []  # finalizers for after those of the trainer's request
        self.on_failure: list[Callable[[BaseException], object]] = []  # undoes what nobody will finish
        self.local_copies: int | None = None  # on other nodes, for a save to the local tier
        self.record: SaveRecord | None = None
        self.error: BaseException | None = None

    @contextlib.contextmanager
    def blocking(self) -> Iterator[None]:
        """Training stands still in here, unless a background thread has taken the save over."""
        with (
            self.logging_failure(),
            contextlib.nullcontext() if self.is_in_background else self.watch.blocking(),
        ):
            yield

    @contextlib.contextmanager
    def surviving(self) -> Iterator[None]:
        """Like `blocking`, but training goes on after a local save's failure that all ranks know of."""
        try:
            with self.blocking():
                yield
        except FastCkptError as error:
            if self.local_copies is None or not error.is_on_every_rank:
                raise

    @contextlib.contextmanager
    def logging_failure(self) -> Iterator[None]:
        """An error is logged as this save's failure, and raised."""
        try:
            yield
        except BaseException as error:  # DCP's own errors are no Exceptions
            self.fail(error)
            raise

    def fail(self, error: BaseException) -> None:
        """Only the first failure is logged, and none after the save's own record."""
        while self.on_failure:
            self.on_failure.pop()(error)
        if self.error or self.record:
            return
        self.error = error
        if self.local_copies is None:
            self._report(FailureRecord(step=self.step, path=self.path, error=describe(error)))
            reporter.flush_before_failing()
        else:
            self._report(Alert("Local checkpoint failed", f"Step {self.step}: {describe(error)}"))

    def conclude_with(self, request: Any) -> None:
        """For an async save, which ends when a queue finalizes its request."""
        self.watch.asynchronous = True
        request.add_finalize_fn(self)

    def conclude(self) -> None:
        """Collective. Commits, stops the clock, builds the record, and only then logs it."""
        while self.final and not self.error:
            with self.blocking():
                self.final.pop(0)()
        while self.commits and not self.error:
            started = time.monotonic()
            with self.surviving():
                self.commits.pop(0)()
            self.watch.phases.commit_s += time.monotonic() - started
        if not self.record and not (self.error and self.local_copies is not None):
            self.on_failure.clear()
            phases = self.watch.phases
            if self.last_steps or phases.written_at is None:
                self.watch.mark_durable()
            while self.last_steps:
                with self.blocking():
                    self.last_steps.pop(0)()
            if phases.written_at is None and not phases.bytes and self.ranks.is_first:
                phases.bytes = size_on_storage(self.path, self.config.timeout)  # another writer does not tell
            self.record = self.watch.stop(self.step, self.path, self.ranks)
            self._report(
                self.record
                if self.local_copies is None
                else LocalSaveRecord.of(self.record, self.local_copies)
            )

    def _report(self, event: Event) -> None:
        reporter.report(event, self.config, self.run_directory, is_first=self.ranks.is_first)

    def __call__(self) -> None:
        """So that it can be an async request's last finalizer."""
        self.conclude()


def size_on_storage(path: str, timeout: float) -> int:
    """What can't be measured counts as nothing: a figure for the log must not stop training."""

    def measure() -> int:
        total, files = 0, [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
        for file in files or [path]:
            with contextlib.suppress(OSError):
                total += os.path.getsize(file)
        return total

    try:
        return within(timeout, path, measure)
    except OSError:
        return 0
