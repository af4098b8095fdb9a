"""A lock on a directory that all nodes see, and that the kernel releases when its holder dies."""

import contextlib
import errno
import fcntl
import os
import struct

from ..notices import warn_once
from . import files

LOCK_FILE = ".fast-ckpt-lock"
# Not flock, which GPFS keeps to one node, and not lockf, which any thread of the holder would pass.
_WHOLE_FILE = struct.Struct("hhqqi4x")


class DirectoryLock:
    """Making it waits for the lock, and `close` releases it."""

    def __init__(self, directory: str) -> None:
        self._path = os.path.join(directory, LOCK_FILE)
        while True:
            self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            try:
                if self._acquire():
                    return
            except BaseException:
                os.close(self._fd)
                raise
            os.close(self._fd)

    def close(self) -> None:
        files.remove(self._path)
        with contextlib.suppress(OSError):
            self._set(fcntl.F_UNLCK)  # a forked child may hold the descriptor too
        with contextlib.suppress(OSError):
            os.close(self._fd)

    def _acquire(self) -> bool:
        """False if the last holder has removed the file that we waited for."""
        try:
            self._set(fcntl.F_WRLCK)
            return os.path.samestat(os.fstat(self._fd), os.stat(self._path))
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return False
            if error.errno not in files.UNSUPPORTED | {errno.ENOLCK}:
                raise
        warn_once(f"{self._path} can't be locked; two jobs must not save there at once", key="lock")
        return True

    def _set(self, kind: int) -> None:
        fcntl.fcntl(self._fd, fcntl.F_OFD_SETLKW, _WHOLE_FILE.pack(kind, os.SEEK_SET, 0, 0, 0))
