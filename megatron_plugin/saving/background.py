"""Ends a `dcp.async_save` without the training thread, which may never look at its future."""

import collections
import concurrent.futures
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..dcp.stock_errors import like_stock
from ..distributed.background_ranks import BackgroundRanks
from ..engine.staging import unpin_released
from ..stores import Store
from ..timing.timed_save import TimedSave
from ..util.threads import fulfil
from .running import RunningSave

_running: dict[Future[Any], Store] = {}
_timed_so_far = collections.Counter[str]()


class _Saved(Future[Any]):
    """Training stands still while it waits for this."""

    def __init__(self, timed: TimedSave) -> None:
        super().__init__()
        self._watch = timed.watch

    def result(self, timeout: float | None = None) -> Any:
        with self._watch.blocking():
            concurrent.futures.wait([self], timeout)
            unpin_released()
            return super().result(0)


def commit(save: RunningSave, timed: TimedSave, result: object) -> Future[Any]:
    timed.ranks = BackgroundRanks(timed.ranks, f"save/{save.number}", timed.config.timeout)
    save.hand_over(timed.ranks)

    def finish() -> object:
        with like_stock():
            save.commit()
        return result

    _running[future := _conclude_after(finish, timed)] = save.store
    save.has_owner = True
    return future


def time_only(theirs: Future[Any], timed: TimedSave) -> Future[Any]:
    # Counted, not agreed on: torch's thread is making collectives on this group by now.
    group = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{timed.ranks.name}"
    _timed_so_far[group] += 1
    timed.ranks = BackgroundRanks(timed.ranks, f"timed/{group}/{_timed_so_far[group]}", timed.config.timeout)
    return _conclude_after(theirs.result, timed)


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


def _conclude_after(finish: Callable[[], Any], timed: TimedSave) -> Future[Any]:
    def run() -> Any:
        with timed.logging_failure():
            result = finish()
        timed.conclude()
        return result

    future = _Saved(timed)
    # No daemon: like torch's thread, it is waited for at exit.
    threading.Thread(target=fulfil, args=(future, run, ()), name="fast-ckpt-commit", daemon=False).start()
    return future
