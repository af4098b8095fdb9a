"""A queue for async saves with the interface of Megatron's and NVRx's `AsyncCallsQueue`, and no process."""

import collections
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..distributed.ranks import Ranks, attempt
from ..errors import FastCkptError, SaveError
from ..saving.ahead import commit_ahead
from ..saving.deferred import DeferredFinalizer
from ..saving.running import RunningSave, State
from ..timing.timed_save import TimedSave
from ..util.notices import warn_once
from . import compat
from .write_signal import WriteSignal, wait_for_end

# With saves of more steps in the queue, a poll waits for the oldest commit. Otherwise a trainer that saves
# faster than storage commits would get ever further ahead of its newest checkpoint.
_MOST_PENDING_STEPS = 2


class StartedRequest(compat.Request):
    """For a save that our threads are writing already, so that a queue only has to finalize it."""

    @classmethod
    def of(cls, save: RunningSave) -> "StartedRequest":
        """A stock queue finalizes it as soon as its worker returns, so that waits for the write."""
        signal = WriteSignal()
        save.when_written(signal.end)
        return cls(wait_for_end, (signal.path, signal.name, save.timeout), [save])

    def freeze(self) -> compat.Request:
        """Only a stock queue calls this, to schedule the request. Its worker then waits for the commit."""
        frozen = super().freeze()
        save = next((each for each in self.finalize_fns if isinstance(each, RunningSave)), None)
        # What follows a commit may hash the directory, which the trainer may not have filled yet.
        if not save or save.commits_ahead or save.after_commit:
            return frozen
        signal = WriteSignal()
        commit_ahead(save, signal.end)
        return frozen._replace(async_fn_args=(signal.path, signal.name, save.timeout))


def request_for(save: RunningSave) -> StartedRequest | None:
    """What `dist_checkpointing.save` returns, which for a sync save is nothing."""
    return None if save.state is State.COMMITTED else StartedRequest.of(save)


@dataclass
class _Entry:
    number: int
    finalizers: list[Callable[[], Any]]
    timed: TimedSave | None
    stock_number: int | None  # in the stock queue, for a request that is not ours
    ranks: Ranks
    finalized: int = 0  # how many of the finalizers have ended

    @property
    def saves(self) -> list[RunningSave]:
        return [finalizer for finalizer in self.finalizers if isinstance(finalizer, RunningSave)]

    def advance(self, blocking: bool) -> bool:
        """Run the finalizers in order until one must wait for storage. Return whether all have ended."""
        for finalizer in self.finalizers[self.finalized :]:
            if not isinstance(finalizer, RunningSave | DeferredFinalizer):
                finalizer()
            elif not finalizer.advance(blocking=blocking):
                return False
            self.finalized += 1
        return True

    def abort(self, cause: BaseException | None = None) -> None:
        for finalizer in self.finalizers:
            if isinstance(finalizer, RunningSave):
                finalizer.abort(cause)
            elif isinstance(finalizer, DeferredFinalizer):
                finalizer.settle()


class SaveQueue:
    """Finalizes requests in order, on every rank. A `TimedSave` among the finalizers counts that time.

    A poll that is not blocking waits for no storage, so a request takes several: one starts its commit,
    the next its trackers, and the last runs the rest of its finalizers.

    Stock's requests need a process of their own, so they run in a queue that `make_stock_queue` makes.
    """

    def __init__(self) -> None:
        self._entries: collections.deque[_Entry] = collections.deque()
        self._scheduled = 0
        self.make_stock_queue: Callable[[], Any] = compat.stock_queue
        self._stock: Any = None
        self._done_in_stock: set[int] = set()

    def take_over(self, stock: Any) -> None:
        """Use a framework's queue for the requests that are not ours, and close it with this one."""
        self._stock = stock

    def schedule_async_request(self, async_request: Any) -> int:
        stock_number = None
        # Also without a function, as on a rank with nothing to write: stock's queue is collective.
        if not isinstance(async_request, StartedRequest):
            self._stock = self._stock or self.make_stock_queue()
            if self._stock:
                stock_number = self._stock.schedule_async_request(async_request._replace(finalize_fns=[]))
            elif async_request.async_fn:
                warn_once(
                    "an async request that is not a checkpoint runs synchronously, as NVRx is not installed"
                )
                compat.run_request_body(async_request)
        finalizers = list(async_request.finalize_fns)
        timed = next((finalizer for finalizer in finalizers if isinstance(finalizer, TimedSave)), None)
        others = [finalizer for finalizer in finalizers if finalizer is not timed]
        if timed:
            others, timed.final = others + timed.final, []
        entry = _Entry(self._scheduled, others, timed, stock_number, timed.ranks if timed else Ranks())
        self._scheduled += 1
        self._entries.append(entry)
        for save in entry.saves:
            save.has_owner = True
        return entry.number

    def maybe_finalize_async_calls(self, blocking: bool = False, no_dist: bool = False) -> list[int]:
        """Collective. Returns the numbers of the requests that it finalized."""
        if no_dist and self._entries and self._entries[0].ranks.size > 1:
            raise SaveError("a checkpoint is committed by all ranks together, so no_dist cannot be honoured")
        finalized = []
        while self._entries:
            number = self._entries[0].number
            if not self.finalize_oldest(blocking):
                break
            finalized.append(number)
        return finalized

    def finalize_oldest(self, blocking: bool) -> bool:
        entry = self._entries[0]
        try:
            if any(save.was_interrupted for save in entry.saves):  # The caller has had that exception.
                self._drop(entry)
                return True
            with entry.timed.surviving() if entry.timed else contextlib.nullcontext():
                if not self._is_written(entry, blocking):
                    return False
                has_ended, error = attempt(lambda: entry.advance(blocking or self._is_falling_behind()))
                if not (has_ended or error):
                    return False
                if isinstance(error, FastCkptError) and error.is_on_every_rank:
                    raise error
                # Rank 0 writes trackers and markers in its finalizers, and may fail alone.
                entry.ranks.agree(error, doing="finalizing a checkpoint")
            self._drop(entry)
            if entry.timed and not entry.timed.error:
                entry.timed.conclude()
            return True
        except BaseException as error:
            self._drop(entry)
            entry.abort(error)
            if entry.timed:
                entry.timed.fail(error)
            raise

    def _is_falling_behind(self) -> bool:
        steps = {entry.timed.step if entry.timed else f"request {entry.number}" for entry in self._entries}
        return len(steps) > _MOST_PENDING_STEPS

    def _drop(self, entry: _Entry) -> None:
        if self._entries and self._entries[0] is entry:
            self._entries.popleft()

    @property
    def has_shared_save(self) -> bool:
        return any(not entry.timed or entry.timed.local_copies is None for entry in self._entries)

    def get_num_unfinalized_calls(self) -> int:
        return len(self._entries)

    def close(self, abort: bool = False) -> None:
        """Finalize everything (collective), or with `abort` cancel it."""
        if not abort:
            self.maybe_finalize_async_calls(blocking=True)
        while self._entries:
            self._entries.popleft().abort()
        if self._stock:
            self._stock.close(abort=True) if abort else self._stock.close()
            self._stock = None
            self._done_in_stock.clear()

    def _is_written(self, entry: _Entry, blocking: bool) -> bool:
        if entry.stock_number is not None:
            if entry.stock_number not in self._done_in_stock:
                self._done_in_stock.update(self._stock.maybe_finalize_async_calls(blocking))
            if entry.stock_number not in self._done_in_stock:
                return False
        return all(save.poll(blocking=blocking) for save in entry.saves)
