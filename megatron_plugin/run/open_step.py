"""The step of files that this thread is saving, for the calls deep inside a trainer that write into it."""

import contextlib
import contextvars
from collections.abc import Iterator

from .file_step import FileStep

_open: contextvars.ContextVar[FileStep | None] = contextvars.ContextVar("file step", default=None)


def open_step() -> FileStep | None:
    return _open.get()


@contextlib.contextmanager
def opened(files: FileStep) -> Iterator[None]:
    token = _open.set(files)
    try:
        yield
    finally:
        _open.reset(token)
