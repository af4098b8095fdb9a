"""Files that are finished once they can be read, as those of `torch.save` are, and the faster way to that."""

from collections.abc import Hashable

from . import files
from .base import Target
from .posix import PosixStore

_SMALLEST_SAMPLE_BYTES = 64 << 20


class Pace:
    """Learns from a job's saves whether its storage takes bytes faster than its page cache does.

    The page cache takes a file on one thread, and into memory that must first be found and faulted in.
    """

    def __init__(self) -> None:
        self._cached = self._direct = 0.0  # in seconds per byte
        self._has_tried_direct = False

    @property
    def prefers_direct(self) -> bool:
        return self._direct < self._cached

    def note(self, nbytes: int, write_s: float, sync_s: float, *, was_direct: bool) -> None:
        if nbytes < _SMALLEST_SAMPLE_BYTES:
            return
        if was_direct:
            self._direct, self._has_tried_direct = write_s / nbytes, True
            return
        self._cached = write_s / nbytes
        if not self._has_tried_direct:  # The flush shows what storage can do, without a risk to training.
            self._direct = sync_s / nbytes


class UnsyncedStore(PosixStore):
    """Whoever uses it makes the files durable later."""

    def __init__(self, path: str, timeout: float | None, *, prefers_direct: bool) -> None:
        super().__init__(path, timeout)
        self._prefers_direct = prefers_direct

    def make(self) -> Hashable:
        return super().make(), self._prefers_direct

    def target(self, backend: str) -> Target:
        return super().target("buffered" if backend == "auto" and not self._prefers_direct else backend)

    def create(self, name: str, size: int, target: Target) -> files.NewFile:
        is_direct = target.backend == "direct"
        return files.NewFile(self.path_of(name), direct=is_direct, reserve=size, durable=False)
