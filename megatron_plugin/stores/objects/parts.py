"""Sends a part of an S3 upload again after obstore has given it up.

Obstore does not repeat `400 RequestTimeout`, and can't sign a request anew. It tells that it is done with
a block but not whether the part arrived, and it aborts the upload when it collects a part's failure.
Sending every part with boto instead would hold the GIL. So there are two ways back:

- Both failures take a while. The blocks of a slow part are kept until the server has listed it, and boto
  sends one that is missing. Boto then also completes the upload, before obstore can abort it.
- While nobody waits for their memory, all blocks are kept, so that the whole file can be sent again.
"""

import contextlib
import errno
import functools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy

from .bucket import Bucket

# S3 answers RequestTimeout after 20 s without a byte, so a part that has taken less did not get one.
_SLOW_S = 15.0
# A writer that offers no block for this long is taken to be waiting for memory.
_STARVED_S = 0.05


@dataclass(eq=False)
class _Block:
    start: int
    content: bytes | memoryview
    release: Callable[[], object]
    lent_at: float

    @property
    def end(self) -> int:
        return self.start + len(self.content)


class PartKeeper:
    """The blocks of one upload. `changed` guards them, and is notified when the client drops one."""

    def __init__(
        self, bucket: Bucket, key: str, size: int, part: int, requests: int, changed: threading.Condition
    ) -> None:
        self._bucket, self._key, self._size, self._part = bucket, key, size, part
        self._window, self._changed = requests * part, changed
        self._in_client, self._spare, self._slow = set[_Block](), list[_Block](), list[_Block]()
        self._lent, self._is_memory_wanted, self._is_closed = 0, False, False
        self._completing = threading.Lock()
        self._has_resent = self._has_taken_over = False

    def lend(self, content: bytes | memoryview, release: Callable[[], object]) -> Any:
        with self._changed:
            self._in_client.add(block := _Block(self._lent, content, release, time.monotonic()))
            self._lent = block.end
        array = numpy.frombuffer(content, numpy.uint8)
        weakref.finalize(array, self._dropped, block).atexit = False
        return array

    def wait_for_room(self, is_offered: Callable[[], object], is_abandoned: Callable[[], object]) -> None:
        """Until a block is offered and the client may take it. Meanwhile repairs slow parts that failed."""

        def has_work() -> object:
            return is_offered() or is_abandoned() or self._slow

        while True:
            with self._changed:
                if not self._changed.wait_for(has_work, _STARVED_S):
                    self._changed.wait_for(lambda: has_work() or self._spare)
                    if not has_work():
                        self._is_memory_wanted = True
                        _release(self._spare)
                        continue
                self._changed.wait_for(lambda: self._has_room() or is_abandoned() or self._slow)
                if is_abandoned() or not (slow := list(self._slow)):
                    return
            with contextlib.suppress(PermissionError):  # then the client tells if a part has failed
                self._send_missing(self._parts_of(slow))
            with self._changed:
                del self._slow[: len(slow)]
                self._is_memory_wanted = True
            _release(slow)

    def complete_if_a_part_has_failed(self) -> None:
        """Once all blocks are lent. The client then fails, and `Bucket.put` finds its object in place."""
        with self._completing, contextlib.suppress(OSError):  # the client's own error says more
            with self._changed:
                slow, self._slow = self._slow, []
                self._spare += slow
            if self._has_taken_over:
                return
            self._send_missing(self._parts_of(slow))
            if self._has_resent and (upload_id := self._upload_id()):
                self._has_taken_over = True
                self._send_missing(numbers := range(1, -(-self._size // self._part) + 1))
                stored = self._stored(upload_id)[0]
                if stored.keys() == set(numbers):  # S3 would complete it with a gap too
                    parts = {"Parts": [stored[number] for number in numbers]}
                    self._call("complete_multipart_upload", UploadId=upload_id, MultipartUpload=parts)

    def whole_file(self) -> tuple[list[Any], float] | None:
        """Its blocks and when the last was lent, if all are kept and there is time to send them again."""
        with self._changed:
            blocks = self._kept(0, self._size)
        if sum(len(block.content) for block in blocks) < self._size:
            return None
        arrays, since = [numpy.frombuffer(block.content, numpy.uint8) for block in blocks], blocks[-1].lent_at
        return (arrays, since) if self._bucket.retries.has_time(since) else None

    def close(self) -> None:
        """A block that the client still has is released when it drops it."""
        with self._changed:
            self._is_closed = True
            _release(self._spare)
            _release(self._slow)

    def _dropped(self, block: _Block) -> None:
        with self._changed:
            self._in_client.remove(block)
            is_slow = not self._is_closed and time.monotonic() - block.lent_at > _SLOW_S
            is_all_lent = self._lent == self._size
            if is_slow:
                self._slow.append(block)
            elif not self._is_closed and (is_all_lent or not self._is_memory_wanted):
                self._spare.append(block)
            else:
                block.release()
            self._changed.notify_all()
        if is_slow and is_all_lent:
            # Here, on the client's own thread: until this returns, it can't see the failure and abort.
            self.complete_if_a_part_has_failed()

    def _has_room(self) -> bool:
        """A block that reaches into the unfinished part does not count, as only more blocks can free it."""
        sent = self._lent - self._lent % self._part
        return sum(len(block.content) for block in self._in_client if block.end <= sent) < self._window

    def _parts_of(self, blocks: list[_Block]) -> list[int]:
        part = self._part
        return sorted({n + 1 for block in blocks for n in range(block.start // part, -(-block.end // part))})

    def _kept(self, start: int, end: int) -> list[_Block]:
        blocks = (*self._in_client, *self._spare, *self._slow)
        return sorted((b for b in blocks if b.start < end and b.end > start), key=lambda b: b.start)

    def _send_missing(self, numbers: Sequence[int]) -> None:
        if not (numbers and (upload_id := self._upload_id())):
            return
        stored, options = self._stored(upload_id)
        for number in numbers:
            if number not in stored:
                body, since = self._content_of(number)
                self._call("upload_part", since, UploadId=upload_id, PartNumber=number, Body=body, **options)
                self._has_resent = True

    def _content_of(self, number: int) -> tuple[bytes, float]:
        """Also when it was first sent. Copied under the lock, as a released block is refilled."""
        start, end = (number - 1) * self._part, min(number * self._part, self._size)
        with self._changed:
            blocks = self._kept(start, end)
            body = b"".join(memoryview(b.content)[max(0, start - b.start) : end - b.start] for b in blocks)
        if len(body) != end - start or not self._bucket.retries.has_time(blocks[-1].lent_at):
            reason = f"part {number} has failed, and can't be sent again"
            raise OSError(errno.EIO, reason, self._bucket.url(self._key))
        return body, blocks[-1].lent_at

    def _upload_id(self) -> str | None:
        listed = self._bucket.retries.run(functools.partial(self._bucket.unfinished, self._key))
        own = [upload.id for upload in listed if upload.key == self._key]
        return own[0] if len(own) == 1 else None

    def _stored(self, upload_id: str) -> tuple[dict[int, dict[str, Any]], dict[str, str]]:
        """The parts that have arrived, as completing names them, and the options that another one needs."""
        pages = [self._call("list_parts", UploadId=upload_id)]
        while pages[-1].get("IsTruncated"):
            marker = pages[-1]["NextPartNumberMarker"]
            pages.append(self._call("list_parts", UploadId=upload_id, PartNumberMarker=marker))
        algorithm = pages[0].get("ChecksumAlgorithm")
        names = {"PartNumber", "ETag", f"Checksum{algorithm}"}
        parts = [part for page in pages for part in page.get("Parts", ())]
        stored = {part["PartNumber"]: {name: part[name] for name in names & part.keys()} for part in parts}
        return stored, {"ChecksumAlgorithm": algorithm} if algorithm else {}

    def _call(self, operation: str, since: float | None = None, **arguments: Any) -> Any:
        request = functools.partial(self._bucket.call_s3, operation, self._key, **arguments)
        return self._bucket.retries.run(request, since)


def _release(blocks: list[_Block]) -> None:
    while blocks:
        blocks.pop().release()
