"""Bytes at a place. Knows nothing of tensors or ranks."""

import contextlib
from collections.abc import Iterator

from ..util.paths import Location, absolute, is_url, parent_and_name
from .base import Store
from .objects.addresses import Unserved, address_of
from .objects.store import ObjectStore
from .posix import PosixStore

__all__ = ["Store", "bucket_at", "reading_through", "store_at", "why_unserved"]

_read_through: dict[str, Store] = {}


def store_at(path: Location, timeout: float | None = None) -> Store | None:
    """The store for a directory, or None for a URL that only the framework's own code can serve."""
    if is_url(path):
        return bucket_at(path, timeout)
    folder, name = parent_and_name(path)
    if folder in _read_through:
        return _read_through[folder].child(name)
    return _read_through.get(absolute(path)) or PosixStore(path, timeout)


def bucket_at(path: Location, timeout: float | None = None) -> ObjectStore | None:
    """None for a directory on a filesystem too."""
    with contextlib.suppress(Unserved):
        return ObjectStore(absolute(path), address_of(absolute(path)), timeout) if is_url(path) else None
    return None


def why_unserved(url: Location) -> str:
    """Why `store_at` has no store for it."""
    try:
        address_of(absolute(url))
    except Unserved as reason:
        return f"fast-ckpt can't reach {absolute(url)}, as {reason}"
    raise ValueError(f"{url} has a store")


@contextlib.contextmanager
def reading_through(store: Store) -> Iterator[None]:
    """Meanwhile it serves its path and its subdirectories, as a path is all that a framework passes on."""
    _read_through[store.path] = store
    try:
        yield
    finally:
        del _read_through[store.path]
