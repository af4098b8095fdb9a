"""Notices that another job has replaced a checkpoint while it was being loaded."""

from collections.abc import Callable
from typing import TypeVar

from ..errors import DamagedCheckpointError, LoadError
from ..integrity.kinds import fingerprint
from ..stores import Store

T = TypeVar("T")


class ReplacementGuard:
    """Which save a directory held when a load began."""

    def __init__(self, store: Store) -> None:
        self._store, self.path = store, store.path
        self.mark = self._mark_now()

    def unless_replaced(self, read: Callable[[], T]) -> T:
        result = self.explaining_damage(read)
        self._check()
        return result

    def explaining_damage(self, read: Callable[[], T]) -> T:
        """What looks like damage may be the old save's files being removed."""
        try:
            return read()
        except DamagedCheckpointError:
            self._check()
            raise

    def _check(self) -> None:
        if self._mark_now() != self.mark:
            raise replaced(self.path)

    def _mark_now(self) -> int:
        return int((fingerprint(self._store, ".") or "0").rpartition("-")[2], 16)


def replaced(path: str) -> LoadError:
    return LoadError(f"{path} was replaced while it was being loaded: load it again")
