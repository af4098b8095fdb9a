"""Ends a `dcp.async_save` without the training thread, which may never look at its future."""

import collections
import concurrent.futures
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..background_ranks import BackgroundRanks
from ..strategies.running import RunningSave
from ..strategies.stock_errors import like_stock
from ..threads import fulfil
from ..timing.timed_save import TimedSave

_ours: set[Future[Any]] = set()
_timed_so_far = collections.Counter[str]()


class _Saved(Future[Any]):
    """Training stands still while it waits for this."""

    def __init__(self, timed: TimedSave) -> None:
        super().__init__()
        self._watch = timed.watch

    def result(self, timeout: float | None = None) -> Any:
        with self._watch.blocking():
            return super().result(timeout)


def commit(save: RunningSave, timed: TimedSave, result: object) -> Future[Any]:
    timed.ranks = BackgroundRanks(timed.ranks, f"save/{save.tag}", timed.config.timeout)
    save.hand_over(timed.ranks)

    def finish() -> object:
        with like_stock():
            save()
        return result

    _ours.add(future := _conclude_after(finish, timed))
    return future


def time_only(theirs: Future[Any], timed: TimedSave) -> Future[Any]:
    # Counted, not agreed on: torch's thread is making collectives on this group by now.
    group = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{timed.ranks.name}"
    _timed_so_far[group] += 1
    timed.ranks = BackgroundRanks(timed.ranks, f"timed/{group}/{_timed_so_far[group]}", timed.config.timeout)
    return _conclude_after(theirs.result, timed)


def wait_for_all() -> bool:
    """Whether one of our saves was still running. Its failure is its future's to tell."""
    running = [future for future in list(_ours) if not future.done()]
    concurrent.futures.wait(running)
    _ours.difference_update([future for future in list(_ours) if future.done()])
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
