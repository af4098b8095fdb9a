"""Save, time and log in one call."""

import functools
import operator
import os
from typing import Any

from ..distributed.ranks import Ranks
from ..errors import SaveError, describe
from ..timing.record import SaveRecord
from ..timing.timed_save import TimedSave
from ..util.paths import Location
from . import compat
from .checkpointer import MegatronCheckpointer
from .queue import SaveQueue
from .save import FastSaveStrategy


def save_and_time(
    sharded_state_dict: dict[str, Any],
    directory: Location,
    *,
    step: int,
    strategy: Any = None,
    **options: Any,
) -> SaveRecord:
    """Save as `dist_checkpointing.save` does, log the save, and return its record.

    All ranks must call this. It first finishes the strategy's async saves.

    Args:
        sharded_state_dict: Megatron's sharded state dict.
        directory: The checkpoint's directory or URL.
        step: The training step, for the record.
        strategy: A `FastSaveStrategy`, alone or in the fully parallel wrapper. By default, one is kept for
            the process. One of Megatron's own strategies is only timed.
        **options: Other arguments of `dist_checkpointing.save`.

    Example:
        record = save_and_time(sharded, "checkpoints/iter_100", step=100)
        print(record.blocked_s)
    """
    checkpointer, strategy = _resolve(strategy, options)
    checkpointer.poll(blocking=True)
    with checkpointer.clock.timing(
        operator.index(step), os.fspath(directory), ranks=_ranks(options)
    ) as timed:
        _save(checkpointer, sharded_state_dict, timed.path, strategy, options)
    assert timed.record
    return timed.record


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
            if isinstance(error := self._timed.error, Exception):
                raise error
            if error:  # Such as a Ctrl-C, which must not be raised twice.
                raise SaveError(f"saving {self._timed.path} was interrupted by {describe(error)}")
            if not self._queue.get_num_unfinalized_calls():
                raise SaveError(f"saving {self._timed.path} was cancelled")
            if not self._queue.finalize_oldest(blocking):
                break
        return self._timed.record


def async_save_and_time(
    sharded_state_dict: dict[str, Any],
    directory: Location,
    *,
    step: int,
    strategy: Any = None,
    **options: Any,
) -> PendingSave:
    """Start a save, and return once the state is copied, so that training may change it again.

    All ranks must call this, and then the result's `poll` or `wait`. Count on the checkpoint only once one
    of those has returned its record. Earlier saves are polled first, and one that has failed raises here. A
    save that was never committed is named in an error at exit.

    Args:
        sharded_state_dict: Megatron's sharded state dict.
        directory: The checkpoint's directory or URL.
        step: The training step, for the record.
        strategy: As for `save_and_time`.
        **options: Other arguments of `dist_checkpointing.save`.

    Example:
        pending = async_save_and_time(sharded, "checkpoints/iter_100", step=100)
        record = pending.poll()  # After each step. It is None until the save is committed.
        record = pending.wait()  # Before you exit.
    """
    checkpointer, strategy = _resolve(strategy, options)
    checkpointer.poll()
    options = {**compat.stock_async_options(), **options, "async_sharded_save": True}
    with checkpointer.clock.timing(
        operator.index(step), os.fspath(directory), ranks=_ranks(options)
    ) as timed:
        request = _save(checkpointer, sharded_state_dict, timed.path, strategy, options)
        timed.conclude_with(request)
        checkpointer.queue.schedule_async_request(request)
    return PendingSave(checkpointer.queue, timed)


@functools.cache
def _default_strategy() -> FastSaveStrategy:
    return FastSaveStrategy()


def _resolve(strategy: Any, options: dict[str, Any]) -> tuple[MegatronCheckpointer, Any]:
    """What has the settings and the queue, and the strategy to save with."""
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
    return (base if isinstance(base, FastSaveStrategy) else _default_strategy())._checkpointer, given


def _ranks(options: dict[str, Any]) -> Ranks:
    return Ranks(options.get("process_group"))


def _save(
    checkpointer: MegatronCheckpointer,
    state: dict[str, Any],
    path: str,
    strategy: Any,
    options: dict[str, Any],
) -> Any:
    is_ours = isinstance(getattr(strategy, "base_strategy", strategy), FastSaveStrategy)
    if is_ours and checkpointer.config.backend != "stock":
        return checkpointer.save(state, path, strategy, **options)
    return checkpointer.save_as_stock(state, path, strategy, **options)
