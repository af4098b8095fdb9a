"""The two trackers, which name the newest checkpoint of a Megatron run."""

import codecs
import io
import re
from typing import NamedTuple

import torch

from ..errors import DamagedCheckpointError
from .archive import in_memory

TEXT_TRACKER = "latest_checkpointed_iteration.txt"
STATE_TRACKER = "latest_train_state.pt"
MAX_TRACKER_BYTES = 1 << 20


class Position(NamedTuple):
    iteration: int
    release: bool = False

    @property
    def name(self) -> str:
        return "release" if self.release else f"iter_{self.iteration:07d}"


def parse_tracker(content: bytes, path: str) -> Position:
    try:
        if not content.strip():
            raise ValueError("it is empty")
        return _from_text(content) if path.endswith(TEXT_TRACKER) else _from_state(content)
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
