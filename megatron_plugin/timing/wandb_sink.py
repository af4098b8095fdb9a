"""Adds rows to the host's W&B run without losing any of ours or theirs.

`log(row, step=N)` drops our row once the host is past N, and a plain `log(row)` moves the step, which
drops the host's. So a row joins the host's open row with `commit=False`, and the next waits until the
step has moved, because two in one step would overwrite each other.
"""

import atexit
import collections
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from ..patching.patch import patch
from ..util.notices import warn, warn_once
from .record import (
    PREFIX,
    STEP_KEY,
    Alert,
    Event,
    FailureRecord,
    LoadRecord,
    LocalSaveRecord,
    Record,
    ResumeCheckRecord,
    SaveRecord,
)
from .sink_thread import SinkThread
from .wandb_service import survive_service_exit

_STEP_POLL_S = 0.25
DRAIN_TIMEOUT_S = 10.0


def active_run() -> Any:
    """The process's run, if it has one. Never imports wandb: the host has, if it uses it."""
    run = getattr(sys.modules.get("wandb"), "run", None)
    if run is not None and getattr(run, "disabled", False) is not True:
        return run
    runs = _unfinished_runs()
    if len(runs) > 1:
        warn_once(
            f"this process has several W&B runs and none is wandb.run, so rows go to the first, {runs[0].id}"
        )
    return runs[0] if runs else None


def _unfinished_runs() -> list[Any]:
    """Oldest first. A run that was made with `reinit="create_new"` is only in this private list."""
    setup = getattr(sys.modules.get("wandb.sdk.wandb_setup"), "_singleton", None)
    if getattr(setup, "_pid", None) != os.getpid():  # a forked process inherits its parent's list
        return []
    return list(getattr(setup, "_active_runs", ()))


class WandbSink:
    """Serves one run. Only its public methods run on the training thread."""

    def __init__(self, run: Any, thread: SinkThread, *, steps_are_iterations: bool) -> None:
        self.run = run
        self._thread, self._pid = thread, os.getpid()
        self._steps_are_iterations = steps_are_iterations
        self._rows: collections.deque[Record] = collections.deque()
        self._open_step: int | None = None
        self._totals = collections.Counter[str]()
        self._timer: threading.Timer | None = None
        self._settings: dict[str, Any] = {}
        self.drained = False
        self.before_drain: list[Callable[[], object]] = []
        survive_service_exit(run)
        thread.submit(self._define_metrics)

        # `finish()` and leaving a `with` block both end in this private method.
        patch(run, "_finish" if hasattr(run, "_finish") else "finish", self._drain_and_finish, stacks=True)
        atexit.register(self.drain)  # after wandb.init, so that it runs before W&B's own

    def _drain_and_finish(self, finish: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.drain()
        return finish(*args, **kwargs)

    def configure(self, settings: dict[str, Any]) -> None:
        if settings != self._settings:
            self._settings = settings
            self._thread.submit(
                lambda: self.run.config.update({"fast_ckpt": settings}, allow_val_change=True)
            )

    def send(self, event: Event) -> None:
        self._thread.submit(lambda: self._take(event))

    def drain(self) -> None:
        """The host logs nothing more, so the remaining rows may move the step."""
        if not self.drained and self._pid == os.getpid():
            for step in self.before_drain:
                step()
            self.drained = True
            self._thread.submit(self._log_rest)
            if not self._thread.wait(DRAIN_TIMEOUT_S):
                warn("W&B does not answer, so its last checkpoint rows are only in the JSON Lines log")

    def _define_metrics(self) -> None:
        self.run.define_metric(STEP_KEY)
        for kind in (SaveRecord, LocalSaveRecord, LoadRecord, FailureRecord, ResumeCheckRecord):
            # Exact keys: a glob would lose against Lightning's `*`.
            for key in set(kind.metric_keys().values()) - {STEP_KEY}:
                self.run.define_metric(key, step_metric=STEP_KEY)

    def _take(self, event: Event) -> None:
        if isinstance(event, Alert):
            self.run.alert(title=event.title[:64], text=event.text[:4096], level="WARN", wait_duration=1)
            return
        self._rows.append(event)
        if isinstance(event, FailureRecord):
            self.run.alert(
                title="Checkpoint save failed", text=str(event)[:4096], level="ERROR", wait_duration=1
            )
        if isinstance(event, SaveRecord | FailureRecord):
            self._summarize(event)
        # Ranks that share a run have no common step to disturb, and `run.step` raises there.
        if self.drained or self.run.settings.mode == "shared":
            self._log_rest()
        else:
            self._log_ready()

    def _summarize(self, event: SaveRecord | FailureRecord) -> None:
        totals: Any = self._totals
        totals["total_saves"] += isinstance(event, SaveRecord)
        totals["total_failures"] += isinstance(event, FailureRecord)
        if isinstance(event, SaveRecord):
            totals["total_blocked_s"] += event.blocked_s
            totals["total_overhead_pct"] = event.overhead_pct
        self.run.summary.update({PREFIX + name: value for name, value in totals.items()})

    def _log_ready(self) -> None:
        while self._rows and not self.drained:
            if (
                self._open_step is not None
                and self.run.step == self._open_step
                and not self._move_on(self._rows[0])
            ):
                self._look_again_soon()
                return
            row = self._rows.popleft()
            self.run.log(row.metrics(), commit=False)
            self._open_step = self.run.step
            self._move_on(row)

    def _move_on(self, row: Record) -> bool:
        """Close the open row if that is safe, so that a host that logs rarely does not hold ours back.

        A host that logs under its iteration never returns to a step below one that it has saved.
        """
        if not (self._steps_are_iterations and isinstance(row, SaveRecord | LocalSaveRecord)):
            return False
        if self._open_step is None or self._open_step >= row.step:
            return False
        self.run.log({}, step=self._open_step + 1, commit=False)
        self._open_step = None
        return True

    def _look_again_soon(self) -> None:
        if not (self._timer and self._timer.is_alive()):
            self._timer = threading.Timer(_STEP_POLL_S, self._wake)
            self._timer.daemon = True
            self._timer.start()

    def _wake(self) -> None:
        self._timer = None
        self._thread.submit(self._log_ready)

    def _log_rest(self) -> None:
        if self._rows and self._open_step is not None and self.run.step == self._open_step:
            self.run.log({}, commit=True)
        while self._rows:
            self.run.log(self._rows.popleft().metrics(), commit=True)
