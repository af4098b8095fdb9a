"""A directory whose new files are finished once they are in the page cache, as `torch.save`'s are."""

from collections.abc import Hashable

from . import files
from .base import Target
from .posix import PosixStore


class PageCacheStore(PosixStore):
    """Whoever uses it makes the files durable later."""

    def make(self) -> Hashable:
        return "page cache", super().make()

    def target(self, backend: str) -> Target:
        return super().target("buffered")

    def create(self, name: str, size: int, target: Target) -> files.NewFile:
        return files.NewFile(self.path_of(name), durable=False)
