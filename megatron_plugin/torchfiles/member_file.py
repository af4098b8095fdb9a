"""A file of a step that is committed as a whole, so that the file needs no commit of its own."""

import os
from collections.abc import Callable, Sequence

from ..format.layout import file_crc
from ..saving.files import SaveFiles
from ..saving.plan import Plan
from ..stores import files
from ..stores.base import Store
from .one_file import Ending, end_file


class MemberFileSave(SaveFiles):
    """It is written under its own name. `on_written` gets the file's status and CRC, on any thread."""

    def __init__(
        self,
        directory: Store,
        on_written: Callable[[os.stat_result, int], object],
        store: Store,
        ending: Ending,
    ) -> None:
        self.path, self.directory, self.names = store.path, directory, [os.path.basename(store.path)]
        self._ending, self._on_written = ending, on_written

    def claim(self, *, is_busy: bool) -> bool:
        files.remove(self.path)  # A trainer may save the same file twice in one step.
        return True

    def assign_names(self, plan: Plan, tag: int | None) -> None:
        self._layout = plan.layout

    def publish(self, crcs: Sequence[int]) -> bool:
        ending = self._ending(self._layout, crcs)
        status = end_file(self.path, ending, sync=False)
        self.trailer_bytes = status.st_size - self._layout.nbytes
        self._on_written(status, file_crc(self._layout, crcs, ending))
        return False

    def release(self) -> None:
        """The step removes what a failed save leaves."""
