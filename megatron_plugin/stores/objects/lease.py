"""A lock that is an object. Its holder keeps rewriting it, and one that stops changing is taken over.

A holder that may not delete it leaves it empty, which means free.
"""

import contextlib
import errno
import secrets
import threading
import time

from ...util.threads import in_thread
from .bucket import ABSENT, Bucket, Stored

LEASE_S = 10.0
_LOOK_AGAIN_S = 0.2


class Lease:
    """Making it waits for the lock, and `close` releases it."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self._bucket, self._key = bucket, key
        self._writing, self._closed = threading.Lock(), threading.Event()
        self._held: Stored | None = self._acquire()
        with contextlib.suppress(RuntimeError):  # no thread starts at exit, and `confirm` still guards
            in_thread(self._keep)

    def confirm(self) -> None:
        """Raises if the lock was taken over, as after a long pause of this process."""
        with self._writing:
            if self._held and time.monotonic() - self._written_at > LEASE_S / 4:
                try:
                    self._held = self._write(self._held)
                except (FileExistsError, FileNotFoundError):
                    self._held = None
            if not self._held:
                raise OSError(errno.ENOLCK, "another job has taken this lock", self._bucket.url(self._key))

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):  # then it runs out
            self.confirm()
            with self._writing:
                held, self._held = self._held, None
                try:
                    self._bucket.try_to_delete([self._key])  # a late retry could delete the next holder's
                except PermissionError:
                    self._bucket.put(self._key, b"", only_if=held)

    def _acquire(self) -> Stored:
        seen, since = None, time.monotonic()
        while True:
            if not seen or not seen.size or time.monotonic() - since > LEASE_S:
                with contextlib.suppress(FileExistsError):
                    return self._write(seen or ABSENT)
            time.sleep(_LOOK_AGAIN_S)
            if (now := self._bucket.head(self._key)) != seen:
                seen, since = now, time.monotonic()

    def _write(self, only_if: Stored | str) -> Stored:
        began = time.monotonic()
        stored = self._bucket.put(self._key, secrets.token_hex(8).encode(), only_if=only_if)
        self._written_at = began
        return stored

    def _keep(self) -> None:
        while not self._closed.wait(LEASE_S / 3):
            with contextlib.suppress(OSError):
                self.confirm()
