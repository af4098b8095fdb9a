"""Writes one rank's snapshot to one store."""

import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from ..errors import SaveError
from ..format.layout import Layout
from ..stores.base import BorrowingOutput, Destination, Output, Store, Target
from ..stores.files import NewFile
from ..util.threads import in_thread, is_called_from
from .resources import IoResources
from .snapshot import SharedBlock, Snapshot, streaming_snapshot

_CLEANUP_WAIT_S = 5.0


class _File:
    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        self.output: Output | None = None
        self.opening = threading.Lock()
        self.written = 0


class WriteJob:
    """Reads `snapshot` into new files called `names`, on the writer threads.

    Failures land in `error` instead of being raised, because all ranks must learn of them together.
    Until it fails, the calling thread takes none of its locks: an interrupt there could leave one held.
    """

    def __init__(
        self,
        resources: IoResources,
        snapshot: Snapshot,
        store: Destination,
        target: Target,
        names: Sequence[str],
    ) -> None:
        self.snapshot, self.backend = snapshot, target.backend
        self.error: BaseException | None = None
        self.write_s, self.timeout = 0.0, resources.config.timeout
        self.finished_at = self._writing_since = time.monotonic()
        self._resources, self._store, self._target = resources, store, target
        self._workers = resources.workers(target.storage)
        self._files = [_File(*file) for file in zip(names, snapshot.layout.file_sizes, strict=True)]
        self._changed = threading.Condition()
        self._ended = threading.Event()
        self._given = self._begun = self._finished = 0  # tasks for the writers
        self._on_end: Callable[[], object] = tuple
        self._unfinished_files = len(self._files)
        self._has_begun_empty_files = False
        snapshot.add_reader(self)

    @property
    def done(self) -> bool:
        return not self._unfinished_files and self.error is None

    @property
    def settings(self) -> dict[str, object]:
        """What the automatic settings came to."""
        return {
            "backend": self.backend,
            "writers": self._workers.threads.writers,
            "intra_op_parallelism": self._workers.threads.intra_op,
            "block_size": self._resources.block_size,
            "files_per_rank": len(self._files),
            "staging_limit": self._resources.staging_limit,
        }

    def when_ended(self, callback: Callable[[], object]) -> None:
        self._on_end = callback
        if self.done or self.error:
            callback()

    def wait(self, seconds: float) -> None:
        """Until it is `done`, for `seconds` at most. Fails the job if nothing has moved for `timeout`."""
        if not self._has_begun_empty_files:
            self._has_begun_empty_files = True
            for file in (file for file in self._files if not file.size):
                self._submit(self._write_empty, file)
        if self.snapshot.complete and seconds > 0:
            self._ended.wait(seconds)
        # Without a block of its own it waits for slots, which an earlier save's writers may still have.
        others_moved_at = 0.0 if self._given > self._finished else self.snapshot.writers_moved_at
        idle = time.monotonic() - max(self.snapshot.moved_at, self._workers.last_progress, others_moved_at)
        if idle > self.timeout and not self.done and not self.error:
            stuck = next((file for file in self._files if file.written < file.size), self._files[0])
            path = self._store.path_of(stuck.name)
            self.fail(SaveError(f"no progress for {idle:.0f} s (the timeout setting) writing {path}"))
            self._resources.abandon()

    def run(self) -> None:
        """Drive the job to its end on one rank alone. Raises, and leaves no file, if it fails."""
        seconds = min(1.0, self._resources.config.timeout)
        try:
            while not self.done:
                self.snapshot.advance(seconds)
                self.wait(seconds)
                if self.error:
                    raise self.error
        except BaseException:
            self.discard()
            raise

    def discard(self) -> None:
        """Stop, and remove the files."""
        self.fail(SaveError("the save was cancelled"))
        self.snapshot.close_if_unread()
        seconds = min(_CLEANUP_WAIT_S, self._resources.config.timeout / 4)
        if not concurrent.futures.wait([in_thread(self._remove_files)], seconds).done:
            self._resources.abandon()  # a write hangs; the files go when it returns

    def take(self, shared: SharedBlock) -> None:
        if shared.block is self.snapshot.layout.blocks[0]:
            self._writing_since = time.monotonic()
        self._submit(self._write, shared)

    def fail(self, error: BaseException) -> None:
        with self._changed:
            self.error = self.error or error
            self._changed.notify_all()
        self.snapshot.drop_reader(self)
        self._ended.set()
        self._on_end()

    def _submit(self, task: Callable[[Any], None], argument: object) -> None:
        self._given += 1
        self._workers.submit(self._on_writer, task, argument)

    def _on_writer(self, task: Callable[[Any], None], argument: object) -> None:
        with self._changed:
            self._begun += 1
        try:
            task(argument)
        except BaseException as error:
            self.fail(error)
        finally:
            with self._changed:
                self._finished += 1
                if self.error:
                    self._changed.notify_all()

    def _write(self, shared: SharedBlock) -> None:
        file = self._files[shared.block.file]
        with contextlib.ExitStack() as holding:
            holding.callback(shared.release)
            is_last = not self.error and self._write_block(file, shared, holding)
        if is_last:
            self._finish(file)

    def _write_empty(self, file: _File) -> None:
        if not self.error:
            self._open(file)
            self._finish(file)

    def _open(self, file: _File) -> Output:
        with file.opening:
            try:
                file.output = file.output or self._store.create(file.name, file.size, self._target)
            except FileExistsError:
                raise
            except BaseException:
                self._store.remove(file.name)  # It may have been made before its space was refused.
                raise
            return file.output

    def _write_block(self, file: _File, shared: SharedBlock, holding: contextlib.ExitStack) -> bool:
        """Returns whether that completed the file."""
        content, offset = shared.content(), shared.block.offset
        output = self._open(file)
        if self._target.in_order:
            with self._changed:
                self._changed.wait_for(lambda: file.written == offset or self.error)
        if self.error:
            return False
        if self._target.part_size(file.size):
            cast(BorrowingOutput, output).lend(content, holding.pop_all().close)
        else:
            output.write(content, offset)
        with self._changed:
            file.written += len(content)
            if self._target.in_order:
                self._changed.notify_all()
            return file.written == file.size

    def _finish(self, file: _File) -> None:
        assert file.output
        file.output.finish()
        with self._changed:
            if self._unfinished_files == 1:
                self.finished_at = time.monotonic()
                self.write_s = self.finished_at - self._writing_since
                self.snapshot.drop_reader(self)  # or the two would keep each other and the slots alive
            self._unfinished_files -= 1
            self._changed.notify_all()
        if self.done:
            self._ended.set()
            self._on_end()

    def _remove_files(self) -> None:
        with self._changed:  # A task that begins later sees the error, and touches no file.
            self._changed.wait_for(lambda: self._begun == self._finished)
        for file in self._files:
            if output := file.output:
                output.abandon()
                # A name that is torch's own may belong to another save by now.
                if not isinstance(output, NewFile) or output.is_at_its_path():
                    self._store.remove(file.name)


def write_now(
    resources: IoResources,
    layout: Layout,
    sources: Sequence[torch.Tensor],
    store: Store,
    target: Target,
    names: Sequence[str],
    *,
    is_staged: bool = False,
) -> WriteJob:
    """Write durably on this rank alone, and return the finished job."""
    if is_called_from(WriteJob.run, Snapshot.advance):  # A signal handler's save needs blocks of its own.
        resources.release()
    snapshot = streaming_snapshot(resources, layout, sources, target, is_staged=is_staged)
    job = WriteJob(resources, snapshot, store, target, names)
    job.run()
    return job
