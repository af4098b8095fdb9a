"""The Linux calls that `os` lacks. Each returns 0 or an errno, and runs without the GIL."""

import ctypes
import os
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)
_int, _long, _address = ctypes.c_int, ctypes.c_int64, ctypes.c_void_p
_SYNC_FILE_RANGE_WRITE = 2
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_ENOSYS = 38


def _call(name: str, *arguments: Any) -> int:
    if not hasattr(_libc, name):
        return _ENOSYS
    return ctypes.get_errno() if getattr(_libc, name)(*arguments) else 0


def fallocate(fd: int, nbytes: int) -> int:
    """Not `os.posix_fallocate`, which writes the whole file where the filesystem has no such call."""
    return _call("fallocate", _int(fd), _int(0), _long(0), _long(nbytes))


def start_writeback(fd: int, offset: int, nbytes: int) -> int:
    return _call("sync_file_range", _int(fd), _long(offset), _long(nbytes), _int(_SYNC_FILE_RANGE_WRITE))


def exchange(first: str, second: str) -> int:
    """Swap two names in one step."""
    here = _int(_AT_FDCWD)
    return _call("renameat2", here, os.fsencode(first), here, os.fsencode(second), _int(_RENAME_EXCHANGE))


def mincore(address: int, nbytes: int, pages: ctypes.Array[ctypes.c_char]) -> int:
    return _call("mincore", _address(address), _long(nbytes), pages)
