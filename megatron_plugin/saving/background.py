"""Ends an async save without the training thread, which may never look at its future."""

import collections
import concurrent.futures
import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any

from ..distributed.background_ranks import BackgroundRanks
from ..engine.staging import unpin_released
from ..stores import Store
from ..timing.reporter import reporter
from ..timing.timed_save import TimedSave
from ..util.threads import fulfil
from .running import RunningSave

_running: dict[Future[Any], Store] = {}
_timed_so_far = collections.Counter[str]()


class SaveFuture(Future[Any]):
    """Training stands still while it waits for this."""

    def __init__(self, timed: TimedSave) -> None:
        super().__init__()
        self.was_asked = False
        self._watch = timed.watch

    def result(self, timeout: float | None = None) -> Any:
        with self._watch.blocking():
            concurrent.futures.wait([self], timeout)
            unpin_released()
            self.was_asked = self.done()
            return super().result(0)


def commit(
    saves: Sequence[RunningSave],
    timed: TimedSave,
    future: SaveFuture,
    result: object = None,
    raising: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext,
) -> SaveFuture:
    """Commit `saves` in order. `raising` surrounds that, and may turn an error into the caller's kind."""
    timed.ranks = BackgroundRanks(timed.ranks, f"save/{saves[0].number}", timed.config.timeout)
    timed.watch.asynchronous = True
    for save in saves:
        save.hand_over(timed.ranks)
        if timed.follows:  # Its failure ends this save before `finish` begins.
            timed.on_failure.append(save.abort)

    def finish() -> object:
        with raising(), contextlib.ExitStack() as unless_committed:
            for save in saves:
                unless_committed.callback(save.abort)
            for save in saves:
                save.commit()
        return result

    _running[_conclude_after(finish, timed, future)] = saves[0].store
    for save in saves:
        save.has_owner = True
    return future


def carry_on(finish: Callable[[], object], number: int, timed: TimedSave, future: SaveFuture) -> None:
    """Call `finish`, whose collectives must go through `timed.ranks`. All ranks have the same `number`."""
    timed.ranks = BackgroundRanks(timed.ranks, f"step/{timed.step}/{number}", timed.config.timeout)
    _conclude_after(finish, timed, future)


def follow(theirs: Future[Any], timed: TimedSave, future: SaveFuture) -> SaveFuture:
    """For a save that torch's own thread makes."""
    # Counted, not agreed on: torch's thread is making collectives on this group by now.
    group = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{timed.ranks.name}"
    _timed_so_far[group] += 1
    timed.watch.asynchronous = True
    timed.ranks = BackgroundRanks(timed.ranks, f"timed/{group}/{_timed_so_far[group]}", timed.config.timeout)
    return _conclude_after(theirs.result, timed, future)


def wait_for_saves(only_to: Store | None = None) -> bool:
    """Returns whether one was still running. Its failure is its future's to tell."""
    for future in [future for future in list(_running) if future.done()]:
        _running.pop(future, None)
    identity = only_to.identity() if only_to and _running else None
    running = [
        future for future, store in list(_running.items()) if not only_to or store.identity() == identity
    ]
    concurrent.futures.wait(running)
    return bool(running)


def _conclude_after(finish: Callable[[], Any], timed: TimedSave, future: SaveFuture) -> SaveFuture:
    def run() -> Any:
        with timed.logging_failure():
            if timed.follows and (error := timed.follows.exception()):
                raise error
            result = finish()
        timed.conclude()
        return result

    timed.is_in_background = True
    # No daemon: like torch's thread, it is waited for at exit.
    threading.Thread(target=fulfil, args=(future, run, ()), name="fast-ckpt-commit", daemon=False).start()
    reporter.expect(future, timed.config)
    return future
