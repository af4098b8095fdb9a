"""Bytes at a place. Knows nothing of tensors or ranks."""

from ..paths import Location, is_url
from .base import Store
from .posix import PosixStore

__all__ = ["Store", "store_at"]


def store_at(path: Location, timeout: float | None = None) -> Store | None:
    """The store for a directory, or None for a URL, which only the framework's own code serves."""
    return None if is_url(path) else PosixStore(path, timeout)
