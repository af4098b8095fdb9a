"""The one timing wrapper: one record per save, although it passes several layers, and may hold another."""

import contextlib
import contextvars
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ..config import FastCkptConfig
from ..distributed.ranks import Ranks
from ..patching import switch_state
from ..util.notices import is_first_in_job, warn_once
from .record import Event
from .reporter import reporter
from .stopwatch import Phases, load_record
from .timed_save import TimedSave

if TYPE_CHECKING:
    from ..engine.write_job import WriteJob

_innermost: contextvars.ContextVar[TimedSave | None] = contextvars.ContextVar("save", default=None)


def timing_now() -> TimedSave | None:
    """The save that any clock is timing on this thread."""
    return _innermost.get()


def say_not_asynchronous(config: FastCkptConfig, reason: str) -> None:
    warn_once(f"asynchronous={config.asynchronous} does nothing here: {reason}", key="asynchronous")


class Clock(threading.local):
    """Each thread has its own state."""

    def __init__(self, config: FastCkptConfig, after_each: Callable[[], None] = lambda: None) -> None:
        self.config = config
        self.current: TimedSave | None = None
        self._current_path = ""  # as it was given; a layer further in may know better
        self.steps_spared: int | None = None  # by the local checkpoint that is being loaded
        self._after_each, self._has_compared = after_each, False
        self._running = contextlib.ExitStack()

    @property
    def phases(self) -> Phases:
        """Where a writer notes its figures. They are dropped if nobody is timing."""
        return self.current.watch.phases if self.current else Phases()

    @contextlib.contextmanager
    def timing(
        self, step: int, path: str, *, ranks: Ranks | None = None, run_directory: str | None = None
    ) -> Iterator[TimedSave]:
        """The outermost layer with this path owns the record, which is collective.

        A save inside another, such as NeMo's EMA weights, stops the other's clock meanwhile.
        """
        outer, outer_path = self.current, self._current_path
        if outer and outer_path == path:
            yield outer
            return
        _announce_the_switch()
        self._running.close()
        timed = TimedSave(step, path, self.config, ranks=ranks, run_directory=run_directory)
        innermost = _innermost.get()

        def restore() -> None:
            _innermost.set(innermost)
            self.current, self._current_path = outer, outer_path

        try:
            self.current, self._current_path = timed, path
            _innermost.set(timed)
            self._running.enter_context(timed.watch.blocking())
            yield timed
            self._running.close()
            # Otherwise its request or a background thread concludes it.
            if not (timed.watch.asynchronous or timed.is_in_background or timed.error):
                timed.conclude()
            restore()
            self._resume(outer)
            self._compare_with_setting(timed)
            self._after_each()
        except BaseException as error:  # Unlike a `finally`, this also runs if the lines above are cut short.
            restore()
            self._running.close()
            timed.fail(error)
            self._resume(outer)
            raise

    def _compare_with_setting(self, timed: TimedSave) -> None:
        """Only the first save tells, as many trainers make their last one synchronously."""
        if not self._has_compared and timed.local_copies is None:
            self._has_compared = True
            if self.config.asynchronous == ("off" if timed.watch.asynchronous else "on"):
                say_not_asynchronous(self.config, "this trainer's own option decides that")

    def _resume(self, outer: TimedSave | None) -> None:
        if outer:
            self._running.enter_context(outer.watch.blocking())

    def note_sync_job(self, job: "WriteJob", started: float) -> None:
        """For a save that has just ended: the time before its job is planning, and after it commit."""
        reporter.effective_settings, phases = job.settings, self.phases
        phases.note(job)
        phases.plan_s = max(0.0, job.finished_at - job.write_s - started)
        phases.commit_s = time.monotonic() - job.finished_at

    def report_load(
        self, step: int, path: str, seconds: float, nbytes: int, ranks: Ranks, run_directory: str | None
    ) -> None:
        """Collective, from each rank's own time and bytes."""
        record = load_record(step, path, seconds, nbytes, ranks)
        if self.steps_spared is not None:
            record = dataclasses.replace(record, tier="local", load_steps_spared=self.steps_spared)
            self.steps_spared = None
        reporter.report(record, self.config, run_directory or "", is_first=ranks.is_first)

    def report(self, event: Event, run_directory: str | None) -> None:
        """Logged with the job's own saves, or in no file: what it loads from may be another's directory."""
        reporter.report(event, self.config, run_directory or "")


@functools.cache
def _announce_the_switch() -> None:
    if switch_state.on and is_first_in_job("on"):
        print("fast-ckpt: on. All saves are timed, and standard ones use the fast writer.", flush=True)
