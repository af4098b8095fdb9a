"""A save that has started: all ranks wait for their writers, and then the first rank commits."""

import atexit
import concurrent.futures
import contextlib
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from ..engine.link_job import LinkJob
from ..engine.write_job import WriteJob
from ..errors import SaveError, describe, printable
from ..format.metadata import METADATA
from ..notices import logger
from ..ranks import Ranks
from ..stores.base import Commit, Store
from ..threads import in_thread
from ..timing.stopwatch import Phases
from ..timing.timed_save import TimedSave
from .plan import Plan

# A blocking wait meets the other ranks this often, so that a slow save trips no collective's watchdog.
_LONGEST_TURN_S = 15.0


class RunningSave:
    """Waiting, polling and finishing are collective. Calling the object finishes the save."""

    def __init__(
        self,
        store: Store,
        plan: Plan,
        tag: int,
        ranks: Ranks,
        timeout: float,
        timed: TimedSave | None,
        on_end: Callable[["RunningSave"], None],
    ) -> None:
        self.store, self.tag, self.timeout, self.committed = store, tag, timeout, False
        self._plan, self._phases = plan, timed.watch.phases if timed else Phases()
        self._blocking = timed.blocking if timed else contextlib.nullcontext
        self.after_commit: Callable[[], object] | None = None  # on the first rank, and may take long
        self.compared_s = 0.0  # with earlier saves, whose files it might share
        self._ranks, self._on_end = ranks, on_end
        self._turn_s, self._pid = min(_LONGEST_TURN_S, timeout / 8), os.getpid()
        self._doing = f"saving {store.path}"
        self._failure: BaseException | None = None  # which every rank has
        self._own_error: BaseException | None = None
        self._jobs: Sequence[WriteJob | LinkJob] = []  # the store's, and then one for each copy
        self._commit: Commit | None = None
        self._task: concurrent.futures.Future[Any] | None = None  # the first rank's step on storage
        self._task_since = 0.0
        self._written = False
        atexit.register(self._name_as_unusable)

    @property
    def local_error(self) -> BaseException | None:
        task_error = self._task.exception() if self._task and self._task.done() else None
        return self._own_error or next((job.error for job in self._jobs if job.error), None) or task_error

    def start(self, jobs: Sequence[WriteJob | LinkJob] | None, error: BaseException | None) -> None:
        """With this rank's jobs, or with what kept them from being made."""
        self._jobs, self._own_error = jobs or [], error

    def metadata(self) -> bytes:
        assert self._plan.metadata
        return self._plan.metadata.content(self.tag)

    def when_written(self, callback: Callable[[], object]) -> None:
        """Or has failed, on this rank. It may be called more than once, and on any thread."""
        jobs = self._jobs

        def call_if_last() -> None:
            if all(job.done for job in jobs) or any(job.error for job in jobs):
                callback()

        for job in jobs:
            job.when_ended(call_if_last)
        call_if_last()

    def hand_over(self, ranks: Ranks) -> None:
        """To a background thread, which will finish it with these ranks."""
        self._on_end(self)
        self._ranks, self._on_end, self._blocking = ranks, lambda _: None, contextlib.nullcontext

    def wait_until_tensors_are_free(self) -> None:
        self._take_turns(self._advance_snapshot, blocking=True)

    def stage(self, companions: dict[str, bytes | None], own_files: list[str]) -> None:
        """Let the first rank prepare the commit while the data is being written."""

        def stage() -> None:
            contents = {**companions, METADATA: self.metadata()}
            self._commit = self.store.commit(contents, self._plan.data_files(self.tag), own_files)
            self._commit.stage()

        self._begin_task(stage)

    def poll(self, *, blocking: bool) -> bool:
        """Whether all ranks have their data on storage. Raises on every rank if one has failed."""
        if self._failure:
            raise self._failure
        self._written = self._written or self._take_turns(self._advance_writing, blocking=blocking)
        return self._written

    def __call__(self) -> None:
        if not self.committed:
            with self._blocking():  # a stock queue calls this on the training thread, outside any clock
                self._finish()

    def _finish(self) -> None:
        self.poll(blocking=True)
        try:
            self._ranks.check_alive(self._doing)  # the poll may have been an earlier one
        except SaveError as error:
            self.abort(error)
            raise
        started = time.monotonic()
        jobs, self._jobs = self._jobs, []  # from here on, `.metadata` may name the files: never remove them
        if self._commit:
            self._begin_task(self._commit.publish)
        self._take_turns(self._task_is_done, blocking=True)
        self.committed = True
        self._end()
        if self.after_commit:
            self._ranks.on_each(self.after_commit if self._ranks.is_first else tuple, doing=self._doing)
        if isinstance(job := jobs[0], LinkJob):  # it copied and wrote nothing
            self._phases.write_s = job.write_s
        else:
            self._phases.note(job)
        self._phases.stage_s += self.compared_s
        self._phases.written_at = max(job.finished_at for job in jobs)
        self._phases.commit_s = time.monotonic() - started

    def abort(self, cause: BaseException | None = None) -> None:
        """Cancel this rank's writes and remove its files."""
        if self.committed or self._failure:
            return
        self._failure = cause or SaveError(f"{self._doing} was cancelled")
        self._end()
        jobs, self._jobs = self._jobs, []
        for job in jobs:
            job.fail(self._failure)  # all first, as each waits for blocks that another may be sealing
        for job in jobs:
            job.discard()
        if jobs and self._task:
            concurrent.futures.wait([in_thread(self._discard_commit)], self._turn_s)

    def _end(self) -> None:
        atexit.unregister(self._name_as_unusable)
        self._on_end(self)

    def _discard_commit(self) -> None:
        concurrent.futures.wait([self._task] if self._task else [])
        if self._commit:
            self._commit.discard()

    def _begin_task(self, task: Callable[[], Any]) -> None:
        if self._ranks.is_first:
            self._task, self._task_since = in_thread(task), time.monotonic()

    def _advance_snapshot(self, seconds: float) -> bool:
        if not self._jobs:
            return False
        self._jobs[0].snapshot.advance(seconds)
        for job in self._jobs:
            job.wait(0)
        return self._jobs[0].snapshot.tensors_are_free

    def _advance_writing(self, seconds: float) -> bool:
        if not self._jobs:
            return False
        deadline = time.monotonic() + seconds
        self._jobs[0].snapshot.advance(seconds)
        for job in self._jobs:
            job.wait(deadline - time.monotonic())
        return all(job.done for job in self._jobs) and self._task_is_done(seconds)

    def _task_is_done(self, seconds: float) -> bool:
        if not self._task or concurrent.futures.wait([self._task], seconds).done:
            return True
        since = max([self._task_since, *(job.finished_at for job in self._jobs)])
        if time.monotonic() - since > self.timeout:
            self._own_error = SaveError(f"no progress within the timeout committing {self.store.path}")
        return False

    def _take_turns(self, work: Callable[[float], bool], *, blocking: bool) -> bool:
        """Alternate `work(seconds)`, which says whether it is done, with agreement, until no rank is busy."""
        try:
            while True:
                is_done = work(self._turn_s if blocking else 0.0)
                (busy,) = self._ranks.agree(
                    self.local_error, not is_done, doing=self._doing, timeout=self.timeout
                )
                if not (busy and blocking):
                    return not busy
        except BaseException as error:
            self.abort(error)
            raise

    def _name_as_unusable(self) -> None:
        """At exit. Committing needs a collective, and the other ranks may be gone by now."""
        if self._pid == os.getpid() and (self._ranks.is_first or self.local_error):
            error = self.local_error
            cause = f"it failed with {describe(error)}" if error else "its save was never waited for"
            logger.error(
                "fast-ckpt: %s", printable(f"the checkpoint {self.store.path} is not usable: {cause}")
            )
