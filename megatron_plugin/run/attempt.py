"""One try at loading a checkpoint."""

import os
from typing import Any

from ..errors import LoadError
from ..runs.catalog import Catalog, series_of
from ..runs.choice import Choice, ResumeRequest
from ..stores import Store
from ..util.paths import Location, absolute


class Attempt:
    """Answers a trainer's questions about its trackers while it loads the chosen checkpoint."""

    def __init__(self, catalog: Catalog | None, choice: Choice | None) -> None:
        self.loaded_path: str | None = None
        self.bytes_read = 0  # by this rank
        self.stores: dict[str, Store] = {}  # This and the next are only for `check_resume`.
        self.shards: Any = None
        self._catalog, self._choice, self._was_told = catalog, choice or Choice(), False
        self.step = self._choice.local_step  # for the log, where the checkpoint's name does not tell it

    @property
    def has_checkpoint(self) -> bool:
        return bool(self._choice.path)

    @property
    def local_directory(self) -> str | None:
        """Takes the place of the run's, if the checkpoint is on the local tier."""
        return os.path.dirname(self._choice.path or "") if self._choice.local_step else None

    def position(self, directory: Location) -> tuple[int, bool] | None:
        """None for a directory outside the run."""
        if step := self._choice.local_step:
            is_local = absolute(directory) == self.local_directory
            self._was_told |= is_local
            return (step if is_local else -1), False
        if not self._catalog or (series := self._catalog.series_at(directory)) is None:
            return None
        position = position_in(series, self._choice)
        self._was_told |= position[0] >= 0
        return position

    def check_was_loaded(self, request: ResumeRequest) -> None:
        has_trackers = self._catalog and self._catalog.naming.trackers
        if has_trackers and self._choice.path and not (request.name or self._was_told or self.loaded_path):
            raise LoadError(
                f"the framework never looked for {self._choice.path}, and would start from scratch"
            )


def position_in(series: str, choice: Choice) -> tuple[int, bool]:
    """The iteration and the `release` flag to give a framework that asks one directory's trackers."""
    if not choice.name or series_of(choice.name) != series:
        return -1, False
    name = os.path.basename(choice.name)
    return (0, True) if name == "release" else (int(name.removeprefix("iter_")), False)
