"""A Megatron run's directory: its checkpoints, and the two trackers that name the newest."""

import os
import re

from ..errors import LoadError, describe
from ..format.trackers import MAX_TRACKER_BYTES, Position, parse_tracker
from ..stores.input_file import file_size


def positions(run_directory: str) -> list[Position]:
    """The directories that are named like Megatron's checkpoints, newest first."""
    try:
        with os.scandir(run_directory) as entries:
            names = [entry.name for entry in entries if entry.is_dir()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise LoadError(f"cannot list {run_directory}: {describe(error)}") from error
    numbered = (Position(int(name[5:])) for name in names if re.fullmatch(r"iter_[0-9]+", name))
    found = sorted({position for position in numbered if position.name in names}, reverse=True)
    return found + [Position(0, release=True)] * ("release" in names)


def read_tracker(run_directory: str, name: str) -> Position | None:
    """None if there is no such tracker. Raises `DamagedCheckpointError` if it says nothing usable."""
    path = os.path.join(run_directory, name)
    try:
        os.lstat(path)
        file_size(run_directory, name)
        with open(path, "rb") as file:
            content = file.read(MAX_TRACKER_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise LoadError(f"cannot read {path}: {describe(error)}") from error
    return parse_tracker(content, path)
