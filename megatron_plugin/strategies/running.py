"""A save that has started: all ranks wait for their writers, and then rank 0 commits."""

import atexit
import concurrent.futures
import os
import time
from collections.abc import Callable
from typing import Any

from .. import ranks
from ..engine.resources import IoResources
from ..engine.workers import in_thread
from ..engine.write_job import WriteJob
from ..errors import SaveError, describe
from ..notices import logger
from ..stores.commit import Commit
from ..timing.stopwatch import Phases

# Uncommitted saves in the order of their start, which is the same on every rank.
in_flight: list["RunningSave"] = []
# A blocking wait meets the other ranks this often, so that a slow save trips no collective's watchdog.
_LONGEST_TURN_S = 15.0


class RunningSave:
    """Every method but `abort` is collective. Calling the object finishes the save."""

    def __init__(self, directory: str, tag: int, owner: IoResources, phases: Phases) -> None:
        self.directory, self.owner, self.phases = directory, owner, phases
        timeout = owner.config.timeout
        self.committed = False
        self.after_commit: Callable[[], object] | None = None  # on rank 0, and may take long
        self._tag, self._timeout, self._pid = tag, timeout, os.getpid()
        self._turn_s = min(_LONGEST_TURN_S, timeout / 8)
        self._failure: BaseException | None = None
        self._start_error: BaseException | None = None
        self._job: WriteJob | None = None
        self._commit = Commit(directory, {})
        self._task: concurrent.futures.Future[Any] | None = None  # rank 0's step on storage
        self._task_since = 0.0
        self._written = False

    def start(
        self, make_job: Callable[[], WriteJob], make_commit: Callable[[], Commit], *, snapshot: bool
    ) -> None:
        """Returns once the caller's tensors are no longer needed."""
        in_flight.append(self)
        self._job, self._start_error = ranks.attempt(make_job)

        def stage_commit() -> None:
            self._commit = make_commit()
            self._commit.stage()

        if snapshot:
            self._meet(lambda job: self._advance(job, self._turn_s, until_done=False), blocking=True)
        self._begin_task(stage_commit)
        if not snapshot:
            self.poll(blocking=True)

    @property
    def local_error(self) -> BaseException | None:
        task_error = self._task.exception() if self._task and self._task.done() else None
        return self._start_error or (self._job and self._job.error) or task_error

    def poll(self, *, blocking: bool) -> bool:
        """Whether all ranks have their data on storage. Raises on every rank if one has failed."""
        if self._failure:
            raise self._failure
        seconds = self._turn_s if blocking else 0.0
        if not self._written:
            self._written = self._meet(
                lambda job: self._advance(job, seconds, until_done=True), blocking=blocking
            )
        return self._written

    def __call__(self) -> None:
        if self.committed:
            return
        self.poll(blocking=True)
        started, suffix = time.monotonic(), f"_{self._tag:016x}."
        job, self._job = self._job, None  # from here on, `.metadata` may name the files: never remove them
        self._begin_task(lambda: self._commit.publish(lambda name: suffix in name))
        self._meet(None, blocking=True)
        self.committed = True
        in_flight.remove(self)
        if self.after_commit:
            _, error = ranks.attempt(self.after_commit) if ranks.rank() == 0 else (None, None)
            ranks.agree(error, doing=self._doing, timeout=None)
        assert job
        phases = self.phases
        phases.wait_s += job.wait_s
        phases.stage_s, phases.write_s, phases.written_at = job.stage_s, job.write_s, job.finished_at
        phases.bytes, phases.commit_s = job.layout.nbytes, time.monotonic() - started

    def abort(self, cause: BaseException | None = None) -> None:
        """Cancel this rank's writes and remove its files."""
        if self in in_flight:
            in_flight.remove(self)
            self._failure = cause or SaveError(f"{self._doing} was cancelled")
            if self._job:
                self._job.discard()
                if self._task:
                    self._task.add_done_callback(lambda _: self._commit.discard())
                    concurrent.futures.wait([self._task], self._turn_s)
            self._job = None

    @property
    def _doing(self) -> str:
        return f"saving {self.directory}"

    def _begin_task(self, task: Callable[[], Any]) -> None:
        if ranks.rank() == 0:
            self._task, self._task_since = in_thread(task), time.monotonic()

    def _advance(self, job: WriteJob, seconds: float, *, until_done: bool) -> bool:
        job.advance(seconds, until_done=until_done)
        return (job.done and self._task_done(seconds)) if until_done else job.staged

    def _task_done(self, seconds: float) -> bool:
        if not self._task or concurrent.futures.wait([self._task], seconds).done:
            return True
        since = max(self._task_since, self._job.finished_at if self._job else 0.0)
        if time.monotonic() - since > self._timeout:
            self._start_error = SaveError(f"no progress within the timeout committing {self.directory}")
        return False

    def _meet(self, work: Callable[[WriteJob], bool] | None, *, blocking: bool) -> bool:
        """Take turns of work and of agreement, until no rank is busy."""
        try:
            while True:
                ready = (self._job and work(self._job)) if work else self._task_done(self._turn_s)
                (busy,) = ranks.agree(self.local_error, not ready, doing=self._doing, timeout=self._timeout)
                if not (busy and blocking):
                    return not busy
        except BaseException as error:
            self.abort(error)
            raise


@atexit.register
def _name_unusable_checkpoints() -> None:
    # Committing needs a collective, and the other ranks may be gone by now.
    for save in in_flight:
        if save._pid == os.getpid():
            error = save.local_error
            cause = f"it failed with {describe(error)}" if error else "its save was never waited for"
            logger.error("fast-ckpt: the checkpoint %s is not usable: %s", save.directory, cause)
