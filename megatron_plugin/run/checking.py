"""The check of a checkpoint that a trainer's own code is about to read."""

import os
from collections.abc import Callable

from ..distributed.ranks import Ranks
from ..errors import DamagedCheckpointError, LoadError
from ..integrity.checkup import check_share
from ..stores.posix import PosixStore
from ..util.notices import warn_once
from ..util.paths import parent_and_name


def check_together(path: str, is_needed: Callable[[str], bool], ranks: Ranks, timeout: float) -> int:
    """Return the bytes that this rank has read. They stay in the page cache, for the trainer."""
    folder, name = parent_and_name(path)

    def is_mine(file: str, number: int) -> bool:
        return number % ranks.size == ranks.rank and is_needed(file)

    def check() -> int:
        found = check_share(PosixStore(folder, timeout), name, is_mine)
        for problem in found.problems:
            if problem.file == path or is_needed(problem.file):
                raise DamagedCheckpointError(str(problem))
        for file in found.unchecked_files:
            warn_once(f"{file} has no checksum, so it is loaded unchecked", key="no checksum")
        return found.nbytes

    return ranks.on_each(check, doing=f"checking {os.path.basename(path)}", raises=LoadError)
