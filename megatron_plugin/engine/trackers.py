"""A Megatron run's directory: its checkpoints, and the two trackers that name the newest."""

import codecs
import io
import os
import re
from typing import NamedTuple

import torch

from ..errors import DamagedCheckpointError, LoadError, describe
from .archive import in_memory
from .index import file_size

TEXT_TRACKER = "latest_checkpointed_iteration.txt"
STATE_TRACKER = "latest_train_state.pt"
_MAX_TRACKER_BYTES = 1 << 20


class Position(NamedTuple):
    iteration: int
    release: bool = False

    @property
    def name(self) -> str:
        return "release" if self.release else f"iter_{self.iteration:07d}"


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
            content = file.read(_MAX_TRACKER_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise LoadError(f"cannot read {path}: {describe(error)}") from error
    try:
        if not content.strip():
            raise ValueError("it is empty")
        return _from_text(content) if name == TEXT_TRACKER else _from_state(content)
    except Exception as error:
        raise DamagedCheckpointError(f"the tracker {path} is unreadable: {str(error)[:200]}") from error


def _from_text(content: bytes) -> Position:
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if utf16 else "utf-8-sig").strip().lower()
    if text == "release":
        return Position(0, release=True)
    if not re.fullmatch(r"\+?[0-9]+", text):
        raise ValueError(f"{text[:40]!r} is neither an iteration nor `release`")
    return Position(int(text))


def _from_state(content: bytes) -> Position:
    in_memory(content).check()
    state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    return Position(int(state["step"]), bool(state.get("release", False)))
