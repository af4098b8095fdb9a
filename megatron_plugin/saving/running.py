"""One save's state machine: all ranks wait for their writers, and then the first rank commits.

    WRITING -> WRITTEN -> COMMITTING -> COMMITTED
       |          |           |
       +----------+-----------+-> UNDONE

An exception may reach the calling thread at any line. Whoever catches it calls `abort`, which undoes the
save, or waits for a commit that has begun. Storage is used by other threads, which no signal reaches.
"""

import atexit
import concurrent.futures
import contextlib
import enum
import os
import threading
import time
from collections.abc import Callable, Sequence

from ..distributed.ranks import LATEST_ARRIVAL_S, Ranks, attempt, on_every_rank
from ..engine.link_job import LinkJob
from ..engine.staging import unpin_released
from ..engine.write_job import WriteJob
from ..errors import FastCkptError, SaveError, describe, printable
from ..stores.base import Store
from ..timing.stopwatch import Phases
from ..timing.timed_save import TimedSave
from ..util.notices import logger
from .committer import Committer
from .files import SaveFiles

# A blocking wait meets the other ranks this often, so that a slow save trips no collective's watchdog.
LONGEST_TURN_S = 15.0


class State(enum.Enum):
    WRITING = enum.auto()
    WRITTEN = enum.auto()  # by all ranks
    COMMITTING = enum.auto()
    COMMITTED = enum.auto()
    UNDONE = enum.auto()


class RunningSave:
    """Waiting, polling and committing are collective. Calling the object commits it, as a finalizer."""

    files: SaveFiles  # from `claim` on

    def __init__(
        self,
        store: Store,
        ranks: Ranks,
        timeout: float,
        timed: TimedSave | None = None,
        on_end: Callable[["RunningSave"], None] = lambda save: None,
    ) -> None:
        self.store, self.timeout, self.state = store, timeout, State.WRITING
        self.number = 0  # the same on all ranks, once they have agreed on one
        self.committer: Committer | None = None  # on the first rank
        self.after_commit: Callable[[], object] | None = None  # on the first rank, and may take long
        self.thread = threading.current_thread()
        self.has_owner = False  # such as a queue, which will commit it after the call that started it
        self.commits_ahead = False  # whether a background thread may commit it before the ranks next agree
        self.was_interrupted = False
        self.phases = timed.watch.phases if timed else Phases()
        self._blocking = timed.blocking if timed else contextlib.nullcontext
        self.ranks, self._on_end = ranks, on_end
        self._turn_s, self._pid = min(LONGEST_TURN_S, timeout / 8), os.getpid()
        self._doing = f"saving {store.path}"
        self._verdict: dict[None, State] = {}  # `setdefault` decides atomically, for any thread
        self._failure: BaseException | None = None  # why it was undone
        self._own_error: BaseException | None = None
        self._interruption: BaseException | None = None
        self._has_said_written = False
        self._on_written: list[Callable[[], object]] = []
        self._jobs: Sequence[WriteJob | LinkJob] = []  # the store's, and then one for each copy
        self._waiting_since = time.monotonic()  # for the committer

    @property
    def local_error(self) -> BaseException | None:
        steps = [self.committer.staged, self.committer.ended] if self.committer else []
        errors = [job.error for job in self._jobs] + [
            step.exception() for step in steps if step and step.done()
        ]
        return self._own_error or next(filter(None, errors), None)

    def claim(self, files: SaveFiles, *, is_busy: bool = False) -> bool:
        """Call `files.claim` so that `abort` undoes it."""
        committer = Committer(files, self.after_commit) if self.ranks.is_first else None
        self.files, self.committer = files, committer
        return files.claim(is_busy=is_busy)

    def start(self, jobs: Sequence[WriteJob | LinkJob] | None, error: BaseException | None) -> None:
        """Take this rank's jobs, or the error that kept them from being made."""
        self._jobs, self._own_error = jobs or [], error
        atexit.register(self._name_as_unusable)

    def when_written(self, callback: Callable[[], object]) -> None:
        """Call `callback` once this rank's writes have finished or failed, maybe twice and on any thread."""
        jobs, callbacks = self._jobs, self._on_written
        callbacks.append(callback)

        def call_if_last() -> None:
            if all(job.done for job in jobs) or any(job.error for job in jobs):
                for call in callbacks:
                    call()

        for job in jobs:
            job.when_ended(call_if_last)
        call_if_last()

    def hand_over(self, ranks: Ranks) -> None:
        """Give the save to a background thread, which will commit it with these ranks."""
        self._on_end(self)
        self.ranks, self._blocking = ranks, contextlib.nullcontext

    def wait_until_tensors_are_free(self) -> None:
        self._take_turns(self._advance_snapshot, blocking=True)

    def stage(self) -> None:
        """Let the first rank prepare the commit while the data is being written."""
        if self.committer:
            self._waiting_since = time.monotonic()
            self.committer.stage()

    def poll(self, *, blocking: bool) -> bool:
        """Return whether all ranks have their data on storage. If one has failed, every rank raises."""
        try:
            if self.state is State.WRITING and self._take_turns(self._advance_writing, blocking=blocking):
                self.state = State.UNDONE if self._failure else State.WRITTEN
            if self._failure:
                raise self._failure
            return self.state is not State.WRITING
        except BaseException as error:
            self.abort(error)
            raise

    def advance(self, *, blocking: bool) -> bool:
        """Like `poll`, but it starts the commit of a written save, and returns whether that has ended."""
        try:
            return self.state is State.COMMITTED or (self.poll(blocking=blocking) and self._commit(blocking))
        except BaseException as error:
            self.abort(error)
            raise

    def commit(self) -> None:
        try:
            if self.state is not State.COMMITTED:
                with self._blocking():  # A stock queue calls this on the training thread, outside any clock.
                    self.advance(blocking=True)
        except BaseException as error:
            self.abort(error)
            raise

    __call__ = commit

    def commit_written(self) -> None:
        """Commit files that torch's `dcp.save` has had written, and of which it has heard from all ranks."""
        try:
            self.state = State.WRITTEN
            self.stage()
            self.commit()
        except BaseException as error:
            self.abort(error)
            raise

    def promise_files(self) -> bool:
        """Return whether this rank's files are durable. If so, only the first rank may remove them."""
        if not ((jobs := self._jobs) and all(job.done for job in jobs)):
            return False
        # This comes before the look at the verdict, and `_undo` does the reverse.
        self._has_said_written = True
        return self._verdict.get(None) is not State.UNDONE

    def publish_ahead(self) -> None:
        """Commit from a background thread, once all ranks have promised their files. It raises nothing."""
        assert self.committer and self.committer.ended
        if self._verdict.setdefault(None, State.COMMITTING) is State.COMMITTING:
            self._let_committer_publish()
            concurrent.futures.wait([self.committer.ended], self.timeout)

    def abort(self, cause: BaseException | None = None) -> None:
        """Undo the save, or wait for a commit that has begun. It makes no collective, and may be repeated."""
        if self.state in (State.COMMITTED, State.UNDONE):
            return self._end()
        if self._verdict.setdefault(None, State.UNDONE) is State.UNDONE:
            self._undo(cause)
        elif self.state is State.COMMITTING and getattr(cause, "is_on_every_rank", False):
            self._give_up(cause)  # A commit that fails removes the files by itself.
        else:
            self._settle_commit(cause)

    def abort_unless_owned(self, cause: BaseException) -> None:
        if not self.has_owner:
            self.abort(cause)

    def _commit(self, blocking: bool) -> bool:
        self.ranks.check_alive(self._doing)  # The poll may have been an earlier one.
        if self._verdict.setdefault(None, State.COMMITTING) is State.UNDONE:
            raise self._failure or SaveError(f"{self._doing} was cancelled")
        jobs, started = self._jobs, time.monotonic()
        if self.state is not State.COMMITTING:
            self.state, self._waiting_since = State.COMMITTING, started
            self._let_committer_publish()
        if not self._take_turns(self._commit_has_ended, blocking=blocking):
            return False
        self.state = State.COMMITTED
        self._end()
        if jobs:
            self._note_times(jobs, started)
        return True

    def _let_committer_publish(self) -> None:
        if self.committer:
            jobs = self._jobs
            self.committer.commit(jobs[0].snapshot.crcs if jobs else ())

    def _note_times(self, jobs: Sequence[WriteJob | LinkJob], waited_since: float) -> None:
        if isinstance(job := jobs[0], LinkJob):  # It copied and wrote nothing.
            self.phases.write_s += job.write_s
        else:
            self.phases.note(job)
            self.phases.bytes += self.files.trailer_bytes
        self.phases.written_at = max(job.finished_at for job in jobs)
        self.phases.commit_s += max(
            time.monotonic() - waited_since, self.committer.publish_s if self.committer else 0.0
        )

    def _undo(self, cause: BaseException | None) -> None:
        jobs = self._jobs
        failure = self._give_up(cause)
        for job in jobs:
            job.fail(failure)  # All fail first, as each waits for blocks that another may be sealing.
        # The first rank may have heard that this one is done, and be committing these files by now.
        is_known_to_all = getattr(cause, "was_agreed", False) and not self.commits_ahead
        if self.committer or is_known_to_all or not self._has_said_written:
            for job in jobs:
                job.discard()
        if self.committer:
            has_other_writers = self.ranks.size > 1 or not jobs
            self.committer.undo(self._turn_s, with_data_files=has_other_writers and not is_known_to_all)

    def _settle_commit(self, cause: BaseException | None) -> None:
        """Wait for the commit, which would otherwise remove the next save's files as leftovers."""
        if self.committer and (ended := self.committer.ended):
            self._let_committer_publish()
            if concurrent.futures.wait([ended], self.timeout).done and not ended.exception():
                self.state = State.COMMITTED
                return self._end()
        self._give_up(cause)

    def _give_up(self, cause: BaseException | None) -> BaseException:
        """Note the failure that later calls will raise, which is never the interrupt itself."""
        self.was_interrupted = cause is not None and not isinstance(cause, FastCkptError)
        if isinstance(cause, FastCkptError):
            self._failure = cause
        else:
            how = f"was interrupted by {describe(cause)}" if cause else "was cancelled"
            self._failure = SaveError(f"{self._doing} {how}")
        self.state = State.UNDONE
        self._end()
        return self._failure

    def _end(self) -> None:
        self._jobs = []
        atexit.unregister(self._name_as_unusable)
        self._on_end(self)
        unpin_released()

    def _advance_snapshot(self, seconds: float) -> bool:
        if not (jobs := self._jobs):
            return False
        jobs[0].snapshot.advance(seconds)
        for job in jobs:
            job.wait(0)
        return jobs[0].snapshot.tensors_are_free

    def _advance_writing(self, seconds: float) -> bool:
        if not (jobs := self._jobs):
            return False
        deadline = time.monotonic() + seconds
        jobs[0].snapshot.advance(seconds)
        for job in jobs:
            job.wait(deadline - time.monotonic())
        if not all(job.done for job in jobs):
            return False
        self._has_said_written = True
        return not self.committer or self._has_ended(self.committer.staged, seconds)

    def _commit_has_ended(self, seconds: float) -> bool:
        return not (self.committer and self.committer.ended) or self._has_ended(self.committer.ended, seconds)

    def _has_ended(self, step: concurrent.futures.Future, seconds: float) -> bool:
        if concurrent.futures.wait([step], seconds).done:
            return True
        since = max([self._waiting_since, *(job.finished_at for job in self._jobs)])
        # What follows the commit may read the whole checkpoint, and so has no time limit.
        if time.monotonic() - since > self.timeout and not (self.committer and self.committer.is_published):
            self._own_error = SaveError(f"no progress within the timeout committing {self.store.path}")
        return False

    def _take_turns(self, work: Callable[[float], bool], *, blocking: bool) -> bool:
        """Alternate `work(seconds)`, which says whether it is done, with agreement, until no rank is busy.

        An interrupt of a blocking wait is raised after the next agreement, so that all ranks leave together.
        """
        try:
            while (is_busy := self._take_turn(work, blocking)) and blocking:
                pass
        except FastCkptError as error:
            if not self._interruption:
                raise
            self.abort(error)
            self.was_interrupted = True
        interruption, self._interruption = self._interruption, None
        if interruption:
            raise interruption
        return not is_busy

    def _take_turn(self, work: Callable[[float], bool], blocking: bool) -> bool:
        """Return whether any rank is still busy."""
        is_done, is_committing = False, self.state is State.COMMITTING
        try:
            if is_committing or not self._interruption:
                is_done = work(self._turn_s if blocking else 0.0)
        except BaseException as error:
            if not blocking or self.ranks.size == 1:
                raise
            self._put_off(error)
        if self._failure:  # A signal handler, or another thread, has undone the save meanwhile.
            raise self._failure
        is_busy, lacks_files, highest, negated_lowest = self.ranks.agree(
            self.local_error or (None if is_committing else self._interruption),
            not is_done,
            is_done and is_committing and self._lacks_files(),
            self.number,
            -self.number,
            doing=self._doing,
            timeout=min(self.timeout, LATEST_ARRIVAL_S) if self._interruption else self.timeout,
            on_interrupt=self._put_off if blocking else None,
        )
        if highest != -negated_lowest:
            raise on_every_rank(SaveError(f"{self._doing} failed: another rank has left it for another save"))
        if lacks_files and not self.committer:
            attempt(self.files.remove_earlier)
        return bool(is_busy)

    def _put_off(self, interruption: BaseException) -> None:
        if self._interruption:  # A second Ctrl-C does not wait for anybody.
            raise interruption
        self._interruption = interruption

    def _lacks_files(self) -> bool:
        ended = self.committer and self.committer.ended
        return bool(ended and not ended.exception() and ended.result())

    def _name_as_unusable(self) -> None:
        """Log at exit that the save is lost. A commit needs the other ranks, which may be gone by now."""
        if self.committer and self.committer.is_published:
            return
        if self._pid == os.getpid() and (self.ranks.is_first or self.local_error):
            error = self.local_error
            cause = f"it failed with {describe(error)}" if error else "its save was never waited for"
            logger.error(
                "fast-ckpt: %s", printable(f"the checkpoint {self.store.path} is not usable: {cause}")
            )
