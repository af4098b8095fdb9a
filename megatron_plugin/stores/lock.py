"""A lock on a directory that all nodes see, and that the kernel releases when its holder dies."""

import contextlib
import errno
import fcntl
import os
import struct
import time

from ..util.notices import warn_once
from . import files, filesystems

LOCK_FILE = ".fast-ckpt-lock"
# Not flock, which GPFS keeps to one node, and not lockf, which any thread of the holder would pass.
_WHOLE_FILE = struct.Struct("hhqqi4x")
_LOOK_AGAIN_S, _LONGEST_HOLD_S = 0.05, 120.0


class DirectoryLock:
    """Making it waits for the lock, and `close` releases it."""

    def __init__(self, directory: str) -> None:
        self._path = os.path.join(directory, LOCK_FILE)
        while True:
            self._fd = self._open()
            try:
                if self._acquire():
                    return
            except BaseException:
                os.close(self._fd)
                raise
            os.close(self._fd)

    def close(self) -> None:
        is_sealed = False
        try:
            os.unlink(self._path)
        except OSError as error:
            is_sealed = filesystems.is_sealed(self._path, error)
        with contextlib.suppress(OSError):
            if is_sealed:  # Mountpoint deletes a file only once it is uploaded, which `close` does not await
                os.fsync(self._fd)
        with contextlib.suppress(OSError):
            self._set(fcntl.F_UNLCK)  # a forked child may hold the descriptor too
        with contextlib.suppress(OSError):
            os.close(self._fd)
        if is_sealed:
            self._warn_of_no_lock()
            files.remove(self._path)

    def _open(self) -> int:
        """Where a file can't be opened twice, a held one can't be deleted either, and a left one can."""
        deadline = time.monotonic() + _LONGEST_HOLD_S
        while True:
            try:
                return os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            except OSError as error:
                if not filesystems.is_sealed(self._path, error):
                    raise
                if time.monotonic() > deadline:
                    reason = f"this file can be neither opened nor deleted. {filesystems.BUCKET_ADVICE}"
                    raise OSError(error.errno, reason, self._path) from None
            files.remove(self._path)
            time.sleep(_LOOK_AGAIN_S)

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
        self._warn_of_no_lock()
        return True

    def _warn_of_no_lock(self) -> None:
        warn_once(f"{self._path} can't be locked; two jobs must not save there at once", key="lock")

    def _set(self, kind: int) -> None:
        fcntl.fcntl(self._fd, fcntl.F_OFD_SETLKW, _WHOLE_FILE.pack(kind, os.SEEK_SET, 0, 0, 0))
