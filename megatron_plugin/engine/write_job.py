"""One rank's writing for one save: fill a block, checksum it, write it."""

import collections
import itertools
import threading
import time
from collections.abc import Callable, Sequence

import torch

from ..errors import SaveError
from ..format.layout import Block, Layout
from ..stores import files
from ..stores.filesystems import Target
from .blocks import Copier, Sealer
from .resources import IoResources
from .staging import Slot
from .workers import in_thread

# Device copies that run ahead of the one that is being waited for.
_COPIES_IN_FLIGHT = 4
_CLEANUP_WAIT_S = 5.0


class _Output:
    def __init__(self, path: str, size: int) -> None:
        self.path, self.size = path, size
        self.file: files.NewFile | None = None
        self.opening = threading.Lock()
        self.written = 0


class WriteJob:
    """Writes `sources`, one tensor per frame of `layout`, to new files at `paths`.

    The calling thread drives it with `advance`. A `snapshot` job has copied everything once it is
    `staged`, and needs no more driving. Any other reads its sources until it is `done`.
    Failures land in `error` instead of being raised, because all ranks must learn of them together.
    """

    def __init__(
        self,
        resources: IoResources,
        target: Target,
        layout: Layout,
        sources: Sequence[torch.Tensor],
        paths: Sequence[str],
        *,
        snapshot: bool = False,
    ) -> None:
        self.layout, self.backend = layout, target.backend
        self.error: BaseException | None = None
        self.wait_s = self.stage_s = self.write_s = 0.0
        self.finished_at = self._moved_at = self._writing_since = time.monotonic()

        self._resources, self._snapshot = resources, snapshot
        self._direct = target.backend == "direct"
        self._workers = resources.workers(target.storage)
        on_device = not all(map(resources.device.is_host, sources))
        subclassed = not set(map(type, sources)) <= {torch.Tensor, torch.nn.Parameter}
        self._caller_copies = snapshot or on_device or subclassed
        count = len(layout.blocks)
        if snapshot:
            self._slots = resources.slots(count, pinned=on_device)
        else:
            self._slots = resources.ring(self._workers, count, pinned=on_device)
        self._pool = resources.pool  # keeps the slots pinned
        # Writers would compete with the copy for CPUs and memory, and so lengthen the stall.
        self._ahead = count if snapshot and len(self._slots) == count else _COPIES_IN_FLIGHT
        self._copier: Copier | None = Copier(layout, sources)
        self._sealer = Sealer(layout, beside_training=snapshot)
        self._outputs = [_Output(path, size) for path, size in zip(paths, layout.file_sizes, strict=True)]

        self._next = 0
        self._copying: collections.deque[tuple[Block, Slot, Callable[[], None]]] = collections.deque()
        self._changed = threading.Condition()
        self._in_writers = 0
        self._unfinished_files = len(self._outputs)
        resources.device.synchronize()

    @property
    def staged(self) -> bool:
        return self._next == len(self.layout.blocks) and not self._copying

    @property
    def done(self) -> bool:
        return not self._unfinished_files and self.error is None

    @property
    def crcs(self) -> list[int]:
        """Each payload's CRC-32, once `done`."""
        return self._sealer.crcs

    @property
    def settings(self) -> dict[str, object]:
        """What the automatic settings came to."""
        return {
            "backend": self.backend,
            "writers": self._workers.threads.writers,
            "intra_op_parallelism": self._workers.threads.intra_op,
            "block_size": self._resources.block_size,
            "files_per_rank": len(self._outputs),
            "staging_limit": self._resources.staging_limit,
        }

    def advance(self, seconds: float, *, until_done: bool = True) -> None:
        """Work or wait for about `seconds` at most, and fail if nothing has moved for `timeout`."""
        deadline = time.monotonic() + seconds
        try:
            with torch.no_grad():
                self._stage(deadline)
        except BaseException as error:
            self._fail(error)
            if not isinstance(error, Exception):
                raise
        if until_done and self.staged:
            with self._changed:
                self._changed.wait_for(lambda: self.done or self.error, deadline - time.monotonic())
        idle = time.monotonic() - max(self._moved_at, self._workers.last_progress)
        if idle > self._resources.config.timeout and not self.done and not self.error:
            stuck = [output.path for output in self._outputs if output.written < output.size]
            path = (stuck or [output.path for output in self._outputs])[0]
            self._fail(SaveError(f"no progress for {idle:.0f} s (the timeout setting) writing {path}"))
            self._resources.abandon()

    def run(self) -> None:
        """Drive the job to its end on one rank alone. Raises, and leaves no file, if it fails."""
        try:
            while not self.done:
                self.advance(min(1.0, self._resources.config.timeout))
                if self.error:
                    raise self.error
        except BaseException:
            self.discard()
            raise

    def discard(self) -> None:
        """Stop, and remove the files."""
        self._fail(SaveError("the save was cancelled"))
        while self._copying:
            _, slot, landed = self._copying.popleft()
            try:
                landed()
            except RuntimeError:  # a dead device copies nothing more
                pass
            finally:
                slot.lock.release()
        self._copier, self._slots = None, []
        cleanup = in_thread(self._remove_files)
        try:
            cleanup.result(min(_CLEANUP_WAIT_S, self._resources.config.timeout / 4))
        except TimeoutError:  # a write hangs; the files go when it returns
            self._resources.abandon()

    def _stage(self, deadline: float) -> None:
        blocks = self.layout.blocks
        while self._next < len(blocks) and not self.error:
            # A block always gets the same slot, which keeps its views.
            block, slot = blocks[self._next], self._slots[self._next % len(self._slots)]
            if not slot.lock.acquire(blocking=False) and not self._wait_for(slot, deadline):
                return
            self._next += 1
            if self._caller_copies:
                self._start_copy(block, slot)
                self._hand_over(keep=self._ahead)
            else:
                self._submit(block, slot)
            self._moved_at = time.monotonic()
            if self._moved_at > deadline and self._next < len(blocks):
                return
        if not self.error:
            self._hand_over(keep=0)
            self._slots = []
            if self._caller_copies:
                self._copier = None

    def _wait_for(self, slot: Slot, deadline: float) -> bool:
        if len(self._slots) < len(self.layout.blocks) or not self._snapshot:
            self._hand_over(keep=0)  # the slot may be one of these
        started = time.monotonic()
        acquired = slot.lock.acquire(timeout=max(0.0, deadline - started))
        if self._snapshot and self._next < len(self._slots):  # not used by this save yet
            self.wait_s += time.monotonic() - started
        return acquired

    def _start_copy(self, block: Block, slot: Slot) -> None:
        assert self._copier
        started = time.monotonic()
        try:
            landed = self._resources.device.copy(*self._copier.pairs(block, slot))
        except BaseException:
            self._resources.release()  # some copies may still land in this slot
            slot.lock.release()
            raise
        self._copying.append((block, slot, landed))
        self.stage_s += time.monotonic() - started

    def _hand_over(self, keep: int) -> None:
        """Give the oldest blocks to the writers, each only after its copies have landed."""
        started = time.monotonic()
        landing = list(itertools.islice(self._copying, max(0, len(self._copying) - keep)))
        for _, _, landed in landing:
            landed()
        self.stage_s += time.monotonic() - started
        for _ in landing:
            self._submit(*self._copying.popleft()[:2])

    def _submit(self, block: Block, slot: Slot) -> None:
        with self._changed:
            self._in_writers += 1
        if block is self.layout.blocks[0]:
            self._writing_since = time.monotonic()
        self._workers.submit(self._write, block, slot)

    def _write(self, block: Block, slot: Slot) -> None:
        """Runs on a writer."""
        try:
            try:
                last = not self.error and self._write_block(block, slot)
            finally:
                slot.lock.release()
            if last:
                self._finish(self._outputs[block.file])
        except BaseException as error:
            self._fail(error)
        finally:
            with self._changed:
                self._in_writers -= 1
                if not self._in_writers and self.error:
                    self._changed.notify_all()

    def _write_block(self, block: Block, slot: Slot) -> bool:
        """Returns whether that completed the block's file."""
        output, copy_s = self._outputs[block.file], 0.0
        if not self._caller_copies:
            assert self._copier
            started = time.monotonic()
            torch._foreach_copy_(*self._copier.pairs(block, slot))
            copy_s = (time.monotonic() - started) / self._workers.threads.writers
        self._sealer.seal(block, slot.memory)
        with output.opening:
            output.file = output.file or files.NewFile(output.path, direct=self._direct, reserve=output.size)
        if not self._direct:
            with self._changed:
                self._changed.wait_for(lambda: output.written == block.offset or self.error)
        if self.error:
            return False
        output.file.write(slot.memory[: block.length], block.offset)
        with self._changed:
            output.written += block.length
            if copy_s:
                self.stage_s += copy_s
            if not self._direct:
                self._changed.notify_all()
            return output.written == output.size

    def _finish(self, output: _Output) -> None:
        assert output.file
        output.file.finish()
        with self._changed:
            if self._unfinished_files == 1:
                self.finished_at = time.monotonic()
                self.write_s = self.finished_at - self._writing_since
                self._copier = None
            self._unfinished_files -= 1
            self._changed.notify_all()

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self.error = self.error or error
            self._changed.notify_all()
        self._sealer.cancel()

    def _remove_files(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._in_writers)
        for output in self._outputs:
            if output.file:
                output.file.abandon()
            files.remove(output.path)
