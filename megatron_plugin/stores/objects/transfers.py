"""One object on its way up or down."""

import atexit
import concurrent.futures
import errno
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import numpy

from ...errors import DamagedCheckpointError
from ...format.layout import PAGE
from ...util.threads import in_thread
from ..base import Target
from ..input_file import InputFile, reading
from .bucket import Bucket
from .failures import Transient
from .parts import PartKeeper

_EXIT_WAIT_S = 10.0
_uploads: weakref.WeakSet["Upload"] = weakref.WeakSet()


class Upload:
    """Sends blocks, which must come in order, as parallel parts. The object appears whole or not at all."""

    def __init__(self, bucket: Bucket, key: str, size: int, target: Target) -> None:
        self._bucket, self._key = bucket, key
        self._changed = threading.Condition()
        self._offered: tuple[bytes | memoryview, Callable[[], object]] | None = None
        self._left, self._is_abandoned, self._has_ended = size, False, False
        part = target.part_size(size)
        self._parts: dict[str, Any] = {
            "use_multipart": size > part,
            "chunk_size": part,
            "max_concurrency": target.requests,
        }
        self._keeper: PartKeeper | None = None
        if size > part and bucket.name.provider == "s3":
            self._keeper = PartKeeper(bucket, key, size, part, target.requests, self._changed)
        self._sending = in_thread(self._send)
        _uploads.add(self)

    def write(self, content: bytes | memoryview, offset: int) -> None:
        self.lend(bytes(content), tuple)

    def lend(self, content: bytes | memoryview, release: Callable[[], object]) -> None:
        """Returns once the client has taken it, so that a stalled upload is seen to make no progress."""
        if not len(content):  # the client asks for no block of an empty file
            release()
            return
        with self._changed:
            self._offered = (content, release)
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._offered or self._has_ended)
            refused, self._offered = self._offered, None
        if refused:
            release()
            self._sending.result()
            raise OSError(errno.EFBIG, "more was written than announced", self._bucket.url(self._key))

    def finish(self) -> None:
        if self._left > 0:
            self.abandon()
        self._sending.result()

    def abandon(self) -> None:
        self.stop().exception()  # or the object might appear after its removal

    def stop(self) -> Future[None]:
        with self._changed:
            self._is_abandoned = True
            self._changed.notify_all()
        return self._sending

    def _send(self) -> None:
        try:
            if self._parts["use_multipart"]:
                self._send_parts()
            else:
                self._send_whole()
        finally:
            with self._changed:
                self._has_ended = True
                self._changed.notify_all()

    def _send_whole(self) -> None:
        blocks = list[Any]()
        try:
            blocks.extend(self._blocks())
            self._bucket.put(self._key, blocks or b"")
        finally:
            blocks.clear()  # an error's traceback would keep them from their owner

    def _send_parts(self) -> None:
        # A keeper limits the requests itself, as obstore collects failures whenever it waits for room.
        unlimited = {"max_concurrency": self._left} if self._keeper else {}
        try:
            self._put_parts(self._blocks(), **unlimited)
        except Transient:
            if self._is_abandoned or not (whole := self._keeper and self._keeper.whole_file()):
                raise
            blocks, since = whole
            self._bucket.retries.run(lambda: self._put_parts(iter(blocks)), since)
        finally:
            if self._keeper:
                self._keeper.close()

    def _put_parts(self, blocks: Iterator[Any], **options: Any) -> None:
        try:
            self._bucket.put(self._key, blocks, **self._parts | options)
        except OSError:
            self._bucket.abort_uploads_of(self._key)
            raise

    def _blocks(self) -> Iterator[Any]:
        while self._left > 0:
            yield self._next_block()
        if self._keeper:
            self._keeper.complete_if_a_part_has_failed()

    def _next_block(self) -> Any:
        if self._keeper:
            self._keeper.wait_for_room(lambda: self._offered, lambda: self._is_abandoned)
        with self._changed:
            self._changed.wait_for(lambda: self._offered or self._is_abandoned)
            if self._is_abandoned or not self._offered:
                raise InterruptedError(errno.EINTR, "the upload was abandoned")
            (content, release), self._offered = self._offered, None
            self._left -= len(content)
            self._changed.notify_all()
        if self._keeper:
            return self._keeper.lend(content, release)
        # The client keeps the block for its retries, and only dropping it says that it is done.
        block = numpy.frombuffer(content, numpy.uint8)
        weakref.finalize(block, release).atexit = False
        return block


class Download(InputFile):
    """Each read is a ranged request, and any number may run at once."""

    def __init__(self, bucket: Bucket, key: str, size: int, path: str) -> None:
        self.path, self.size, self._bucket, self._key = path, size, bucket, key

    def close(self) -> None:
        """Connections belong to the bucket."""

    def stop_reading_ahead(self) -> None:
        """It never does."""

    def read_block(self, memory: memoryview, offset: int, count: int) -> memoryview:
        self._fill(block := memory[offset % PAGE :][:count], offset, 0)
        return block

    def _fill(self, memory: memoryview, offset: int, done: int) -> None:
        if not len(memory):
            return
        target = numpy.frombuffer(memory, numpy.uint8)  # unlike a memoryview, it copies without the GIL

        def take(chunk: Any) -> None:
            nonlocal done
            target[done : done + len(chunk)] = numpy.frombuffer(chunk, numpy.uint8)
            done += len(chunk)

        with reading(self.path):
            try:
                self._bucket.get_range(self._key, offset + done, len(memory) - done, take)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ERANGE):
                    raise
                raise DamagedCheckpointError("the object is gone, or has become shorter") from None
        if done != len(memory):
            raise DamagedCheckpointError(f"the file is truncated: it ends at byte {offset + done}")


def _stop_uploads() -> None:
    """They can't be committed any more, and the client's threads must not outlive the interpreter."""
    concurrent.futures.wait([upload.stop() for upload in list(_uploads)], _EXIT_WAIT_S)


# At import, so that it runs after the exit handlers that wait for saves.
atexit.register(_stop_uploads)
os.register_at_fork(after_in_child=_uploads.clear)
