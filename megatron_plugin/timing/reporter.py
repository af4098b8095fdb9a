"""Hands each event to every sink, and never lets one hold up training."""

import atexit
import concurrent.futures
import dataclasses
import functools
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..config import FastCkptConfig
from ..distributed import ranks
from ..errors import without_secrets
from ..stores import store_at
from ..util.notices import warn
from ..util.paths import absolute, is_url, parent_and_name
from .record import Alert, Event, SaveRecord
from .sink_thread import SinkThread
from .sinks import LOG_NAME, to_console, to_log_file
from .wandb_sink import DRAIN_TIMEOUT_S, WandbSink, active_run
from .watch import Watch

# A healthy local sink takes well under this, so its line is out when the save returns.
_LOCAL_WAIT_S = 0.02


class Reporter:
    """There is one per process: `reporter`. Rank 0 prints and keeps the log; any rank may have W&B."""

    def __init__(self) -> None:
        self.steps_are_iterations = False  # whether the host logs to W&B with `step=` its training step
        self.effective_settings: dict[str, Any] = {}  # what automatic settings came to
        self.has_timed_a_save = False
        self._local = {name: SinkThread(name) for name in ("the console", "the JSON Lines log")}
        self._watch, self._watch_thread = Watch(), SinkThread("the alerts")
        self._wandb: WandbSink | None = None
        self._wandb_thread = SinkThread("W&B")
        self._sinks: dict[str, tuple[Callable[[Event], object], SinkThread]] = {}
        self._held: list[Event] | None = None
        self._expected: list[Future[Any]] = []
        atexit.register(self.flush)

    def attach(self, name: str, sink: Callable[[Event], object] | None) -> None:
        """Set the sink of this name, or remove it. It gets every event, on a thread of its own."""
        _, thread = self._sinks.get(name) or (None, SinkThread(name))
        if sink:
            self._sinks[name] = (sink, thread)
        elif self._sinks.pop(name, None):
            thread.close(DRAIN_TIMEOUT_S)

    def report(
        self,
        event: Event,
        config: FastCkptConfig,
        run_directory: str | None = None,
        *,
        is_first: bool | None = None,
    ) -> None:
        """`run_directory` holds the log by default. Unless given, it is the parent of the event's path.

        `is_first` says whether this rank prints and keeps the log, where that is not rank 0's job.
        """
        if run_directory is None and not isinstance(event, Alert):
            run_directory = parent_and_name(event.path)[0]
        log_file = config.log_file
        if not log_file and run_directory and store_at(run_directory):
            log_file = os.path.join(run_directory, LOG_NAME)
        if not isinstance(event, Alert):
            event = dataclasses.replace(event, path=without_secrets(event.path))
        self.find_wandb(config)
        is_first = ranks.rank() == 0 if is_first is None else is_first
        self.has_timed_a_save |= isinstance(event, SaveRecord)
        dispatch = functools.partial(self._dispatch, log_file=log_file and absolute(log_file), local=is_first)
        healthy = [thread for thread in self._local.values() if thread.idle]
        if log_file and is_url(log_file):  # no bucket answers in that time
            healthy = [thread for thread in healthy if thread is self._local["the console"]]
        dispatch(event)
        if isinstance(event, SaveRecord) and (is_first or self._wandb):
            self._watch_thread.submit(lambda: [dispatch(alert) for alert in self._watch.alerts(event)])
        deadline = time.monotonic() + _LOCAL_WAIT_S
        for thread in healthy:
            thread.wait(deadline - time.monotonic())
        if self._wandb and self._wandb.drained:  # from an exit handler: nobody else will wait for the row
            self._wandb_thread.wait(2.0)

    def hold_events(self) -> None:
        """Keep the events that find no W&B run, until `send_held_events`."""
        self._held = []

    def send_held_events(self, config: FastCkptConfig) -> None:
        held, self._held = self._held, None
        if held and (wandb := self.find_wandb(config)):
            for event in held:
                wandb.send(event)

    def expect(self, save: Future[Any], config: FastCkptConfig) -> None:
        """A background thread will report this save, so a W&B run that ends before that waits for it."""
        self._expected = [*(other for other in self._expected if not other.done()), save]
        self.find_wandb(config)

    def flush(self, seconds: float = DRAIN_TIMEOUT_S) -> None:
        """Wait, for a bounded time, until the sinks have seen every event."""
        deadline = time.monotonic() + seconds
        for thread in (
            self._watch_thread,
            *self._local.values(),
            *(thread for _, thread in list(self._sinks.values())),
        ):
            if not thread.wait(deadline - time.monotonic()):
                warn(f"logging to {thread.name} does not finish; its last entries may be missing")

    def flush_before_failing(self) -> None:
        """The launcher kills all ranks as soon as one has exited."""
        self.flush(2.0)
        self._wandb_thread.wait(2.0)

    def find_wandb(self, config: FastCkptConfig) -> WandbSink | None:
        run = active_run()
        if run is None:
            self._wandb = None
            return None
        if not self._wandb or self._wandb.run is not run:
            self._wandb = WandbSink(run, self._wandb_thread, steps_are_iterations=self.steps_are_iterations)
            self._wandb.before_drain.append(lambda: concurrent.futures.wait(self._expected, config.timeout))
            self._wandb.before_drain.append(lambda: self._watch_thread.wait(1.0))
        # Each time: after a resume, the first event comes before automatic settings are known.
        log_file = {"log_file": config.log_file and without_secrets(config.log_file)}
        self._wandb.configure(dataclasses.asdict(config) | log_file | self.effective_settings)
        return self._wandb

    def _dispatch(self, event: Event, *, log_file: str | None, local: bool) -> None:
        """It takes no lock, which an interrupt of the training thread could leave held."""
        if local:
            self._local["the console"].submit(functools.partial(to_console, event))
        if local and log_file:
            self._local["the JSON Lines log"].submit(functools.partial(to_log_file, event, log_file))
        if wandb := self._wandb:
            wandb.send(event)
        elif (held := self._held) is not None:
            held.append(event)
        for sink, thread in list(self._sinks.values()):
            thread.submit(functools.partial(sink, event))


reporter = Reporter()


def add_sink(sink: Callable[[SaveRecord], object]) -> Callable[[], None]:
    """Call `sink(record)` after every timed save to shared storage, on each rank that added it.

    Args:
        sink: It runs on a thread of its own, so it must make no collective. If it raises, a warning says
            so.

    Returns:
        A function that removes the sink.

    Example:
        remove = add_sink(lambda record: print(record.step, record.blocked_s))
    """
    if not callable(sink):
        raise TypeError(f"a sink is a function that takes a SaveRecord, not {sink!r}")
    name = f"the sink {getattr(sink, '__name__', type(sink).__name__)} at {id(sink):#x}"
    reporter.attach(name, lambda event: sink(event) if isinstance(event, SaveRecord) else None)
    return lambda: reporter.attach(name, None)
