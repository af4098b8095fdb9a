"""Temporary files and directories that a later save removes if their writer was killed.

While it lives, the writer holds a lock on an empty file beside the temporary one: its claim.
"""

import contextlib
import fcntl
import functools
import os
import re
import shutil
import struct
import threading
import time
from pathlib import Path

from . import descriptors, files

_CLAIM = re.compile(rf"(?P<stem>\..+)\.claim-(?P<boot>\w+){re.escape(files.TEMPORARY_SUFFIX)}", re.DOTALL)
# Some mounts keep locks to one node, or have none. There, only a long silence shows that a writer is gone.
_SILENCE_S = 3600.0
_WRITE_LOCK = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


class ClaimedTemporary:
    """A new hidden name beside a file. Its methods may hang, so callers run them on other threads."""

    def __init__(self, beside: str) -> None:
        self.path = files.temporary_name(beside)
        stem = self.path.removesuffix(files.TEMPORARY_SUFFIX)
        self.claim_path = f"{stem}.claim-{_boot()}{files.TEMPORARY_SUFFIX}"
        self._fd, self._is_released, self._changing = -1, False, threading.Lock()

    def claim(self) -> None:
        """This first removes the files of killed writers from the directory."""
        _remove_unclaimed(os.path.dirname(self.path))
        with self._changing:
            if self._is_released:  # The caller has been interrupted, or has stopped waiting.
                return
            self._fd = descriptors.open_unshared(self.claim_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
            with contextlib.suppress(OSError):  # The filesystem has no locks.
                fcntl.fcntl(self._fd, fcntl.F_OFD_SETLKW, _WRITE_LOCK)

    def clone(self, source: int, nbytes: int) -> None:
        """Make the file by a reflink, but never after `release`, because nothing would remove it then."""
        with self._changing:
            if not self._is_released:
                files.clone(source, self.path, nbytes)

    def release(self) -> None:
        """Remove the temporary file, if it is still there, and the claim. A later save removes what stays."""
        with self._changing:
            fd, self._fd, self._is_released = self._fd, -1, True
        if fd < 0:
            return
        _remove(self.path)
        with contextlib.suppress(OSError):
            descriptors.close(fd)
        with contextlib.suppress(OSError):
            if not files.exists(self.path):
                files.remove(self.claim_path)


def _remove_unclaimed(directory: str) -> None:
    """Best effort: what can't be shown to be dead stays."""
    with contextlib.suppress(OSError):
        for match in filter(None, map(_CLAIM.fullmatch, os.listdir(directory))):
            claim = os.path.join(directory, match[0])
            temporary = os.path.join(directory, match["stem"] + files.TEMPORARY_SUFFIX)
            with contextlib.suppress(OSError):
                _remove_if_dead(claim, temporary, is_from_this_node=match["boot"] == _boot() != "unknown")


def _remove_if_dead(claim: str, temporary: str, *, is_from_this_node: bool) -> None:
    fd = descriptors.open_unshared(claim, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        try:
            if not _try_lock(fd):
                return
            is_dead = is_from_this_node
        except OSError:
            is_dead = False
        has_begun = files.exists(temporary)  # Before that, a live writer may not have taken its lock yet.
        written_at = os.stat(temporary if has_begun else claim).st_mtime
        if (is_dead and has_begun) or time.time() - written_at > _SILENCE_S:
            _remove(temporary)
            if not files.exists(temporary):
                os.unlink(claim)
    finally:
        descriptors.close(fd)


def _remove(path: str) -> None:
    files.remove(path)
    shutil.rmtree(path, ignore_errors=True)


def _try_lock(fd: int) -> bool:
    """False if someone holds it. Raises where there are no locks."""
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _WRITE_LOCK)
    except BlockingIOError:
        return False
    return True


@functools.cache
def _boot() -> str:
    """The same for all processes under one kernel, which therefore see each other's locks."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    except OSError:
        return "unknown"
