"""Bytes at a place. Knows nothing of tensors or ranks."""

import contextlib
from collections.abc import Iterator

from ..paths import Location, absolute, is_url
from .base import Store
from .posix import PosixStore

__all__ = ["Store", "reading_through", "store_at"]

_read_through: dict[str, Store] = {}


def store_at(path: Location, timeout: float | None = None) -> Store | None:
    """The store for a directory, or None for a URL, which only the framework's own code serves."""
    return None if is_url(path) else _read_through.get(absolute(path)) or PosixStore(path, timeout)


@contextlib.contextmanager
def reading_through(store: Store) -> Iterator[None]:
    """Meanwhile it serves its path, which is all that a framework passes on."""
    _read_through[store.path] = store
    try:
        yield
    finally:
        del _read_through[store.path]
