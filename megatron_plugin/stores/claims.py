"""Temporary files that a later save removes if their writer was killed.

While it lives, the writer holds a lock on an empty file beside the temporary one: its claim.
"""

import contextlib
import fcntl
import functools
import os
import re
import struct
import time
from collections.abc import Iterator
from pathlib import Path

from ..util.threads import within
from . import descriptors, files

_CLAIM = re.compile(rf"(?P<stem>\..+)\.claim-(?P<boot>\w+){re.escape(files.TEMPORARY_SUFFIX)}", re.DOTALL)
# Some mounts keep locks to one node, or have none. There, only a long silence shows that a writer is gone.
_SILENCE_S = 3600.0
_WRITE_LOCK = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)


@contextlib.contextmanager
def claimed_temporary(path: str, timeout: float | None) -> Iterator[str]:
    """A new hidden name beside `path`. First, the files of killed writers in that directory are removed."""

    def claim() -> _Claim:
        _remove_unclaimed(os.path.dirname(path))
        return _Claim(path)

    held = within(timeout, path, claim, undo=_Claim.release)
    try:
        yield held.temporary
    finally:
        with contextlib.suppress(OSError):  # A later save removes what stays.
            within(timeout, path, held.release)


class _Claim:
    def __init__(self, path: str) -> None:
        self.temporary = files.temporary_name(path)
        stem = self.temporary.removesuffix(files.TEMPORARY_SUFFIX)
        self._path = f"{stem}.claim-{_boot()}{files.TEMPORARY_SUFFIX}"
        self._fd = descriptors.open_unshared(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        with contextlib.suppress(OSError):  # The filesystem has no locks.
            fcntl.fcntl(self._fd, fcntl.F_OFD_SETLKW, _WRITE_LOCK)

    def release(self) -> None:
        with contextlib.suppress(OSError):
            descriptors.close(self._fd)
        if not files.exists(self.temporary):
            files.remove(self._path)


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
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary)
            os.unlink(claim)
    finally:
        descriptors.close(fd)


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
