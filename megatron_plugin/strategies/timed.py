"""Save, time and log in one call."""

import functools
import operator
import os
from typing import Any

from .. import ranks
from ..errors import SaveError
from ..stores.filesystems import is_url
from ..timing.record import SaveRecord
from ..timing.timed_save import TimedSave
from . import compat
from .queue import SaveQueue
from .save import Directory, FastSaveStrategy


def save_and_time(
    sharded_state_dict: dict[str, Any],
    directory: Directory,
    *,
    step: int,
    strategy: Any = None,
    **options: Any,
) -> SaveRecord:
    """Save as `dist_checkpointing.save` does, and log the save. Collective.

    `strategy` is a `FastSaveStrategy`, bare or in the fully parallel wrapper; by default one is kept for
    the process. A stock strategy is only timed. `options` are those of `dist_checkpointing.save`.
    Async saves of the same strategy are finished first.
    """
    ours, given = _resolve(strategy, options)
    ours._queue.maybe_finalize_async_calls(blocking=True)
    timed = TimedSave(operator.index(step), os.fspath(directory), ours.config)
    with timed.blocking():
        _save(sharded_state_dict, ours, given, timed, options)
    return timed.conclude()


class PendingSave:
    """An async save. Call `poll` or `wait` on every rank until it gives the record: that commits it."""

    def __init__(self, queue: SaveQueue, timed: TimedSave) -> None:
        self._queue, self._timed = queue, timed

    def poll(self) -> SaveRecord | None:
        """The record, or None while any rank is still writing. Never waits for the write."""
        return self._finalize(blocking=False)

    def wait(self) -> SaveRecord:
        record = self._finalize(blocking=True)
        assert record
        return record

    def _finalize(self, *, blocking: bool) -> SaveRecord | None:
        while not self._timed.record:
            if self._timed.error:
                raise self._timed.error
            if not self._queue.get_num_unfinalized_calls():
                raise SaveError(f"saving {self._timed.path} was cancelled")
            if not self._queue.finalize_oldest(blocking):
                break
        return self._timed.record


def async_save_and_time(
    sharded_state_dict: dict[str, Any],
    directory: Directory,
    *,
    step: int,
    strategy: Any = None,
    **options: Any,
) -> PendingSave:
    """Like `save_and_time`, but returns once the state is copied, and so may change again.

    The checkpoint is usable only after the result's `poll` or `wait` has returned its record.
    Earlier saves that are written by now are committed first, and one that has failed raises here.
    """
    ours, given = _resolve(strategy, options)
    ours._queue.maybe_finalize_async_calls()
    timed = TimedSave(operator.index(step), os.fspath(directory), ours.config, asynchronous=True)
    with timed.blocking():
        options = {**compat.stock_async_options(), **options, "async_sharded_save": True}
        request = _save(sharded_state_dict, ours, given, timed, options)
        request.add_finalize_fn(timed)
        ours._queue.schedule_async_request(request)
    return PendingSave(ours._queue, timed)


@functools.cache
def _default_strategy() -> FastSaveStrategy:
    return FastSaveStrategy()


def _resolve(strategy: Any, options: dict[str, Any]) -> tuple[FastSaveStrategy, Any]:
    """The strategy of ours that has the settings and the queue, and the strategy to save with."""
    if unknown := set(options) - compat.save_options():
        raise TypeError(
            f"unexpected {', '.join(sorted(unknown))}; the options are {sorted(compat.save_options())}"
        )
    given = _default_strategy() if strategy is None else strategy
    base = getattr(given, "base_strategy", given)
    if not isinstance(base, compat.StockSaveStrategy):
        raise TypeError(
            f"strategy must be a FastSaveStrategy or a stock torch_dist strategy, not {strategy!r}"
        )
    return (base if isinstance(base, FastSaveStrategy) else _default_strategy()), given


def _save(
    state: dict[str, Any], ours: FastSaveStrategy, given: Any, timed: TimedSave, options: dict[str, Any]
) -> Any:
    if getattr(given, "base_strategy", given) is ours and ours._writes(timed.path):
        return ours._save_whole(state, timed.path, given, timed.watch.phases, **options)
    if not is_url(timed.path):  # stock expects the directory to exist
        _, error = ranks.attempt(lambda: os.makedirs(timed.path, exist_ok=True))
        ranks.agree(error, doing=f"saving {timed.path}", timeout=None)
    return compat.dist_checkpointing.save(state, timed.path, given, **options)
