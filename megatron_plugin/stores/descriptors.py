"""Descriptors that a forked child does not keep.

A data loader's workers are forked, run no other program, and may live as long as the job. A checkpoint's
file that they held open would keep its space after it is deleted.
"""

import contextlib
import os
from collections.abc import Iterator

_paths: dict[int, str] = {}  # by descriptor
_unlisted: dict[object, str] = {}


def open_unshared(path: str, flags: int, mode: int = 0o666) -> int:
    """Like `os.open`. Close it with `close` of this module."""
    with unlisted(path):
        fd = os.open(path, flags, mode)
        _paths[fd] = path
    return fd


def close(fd: int) -> None:
    with unlisted(_paths.get(fd, "")):
        _paths.pop(fd, None)  # This comes first, because any thread may get the number once it is closed.
        os.close(fd)


@contextlib.contextmanager
def unlisted(path: str) -> Iterator[None]:
    """While `path` may be open under an unknown number. A lock would make a fork wait for storage."""
    _unlisted[token := object()] = path
    try:
        yield
    finally:
        _unlisted.pop(token, None)


def _unlisted_descriptors() -> Iterator[int]:
    for path in set(_unlisted.values()):
        for name in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                opened = os.readlink(f"/proc/self/fd/{name}").removesuffix(" (deleted)")
                if os.path.basename(opened) == os.path.basename(path) and opened == os.path.realpath(path):
                    yield int(name)


def _after_fork() -> None:
    inherited = set(_paths)
    with contextlib.suppress(OSError):
        inherited.update(_unlisted_descriptors())
    _paths.clear()
    _unlisted.clear()
    if inherited:
        # The numbers stay taken, so that their owners may still close them. Reads and writes fail.
        nothing = os.open(os.devnull, os.O_PATH)
        for fd in inherited - {nothing}:
            os.dup2(nothing, fd, inheritable=False)
        os.close(nothing)


os.register_at_fork(after_in_child=_after_fork)
