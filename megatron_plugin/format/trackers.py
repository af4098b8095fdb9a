"""The trackers, which name the newest checkpoint of a run."""

import codecs
import math
import re
from typing import Any, NamedTuple

import torch

from ..errors import DamagedCheckpointError
from .archive import dtype_named, in_memory
from .index import is_shape
from .unpickle import Inert, empty_dict

TEXT_TRACKER = "latest_checkpointed_iteration.txt"
STATE_TRACKER = "latest_train_state.pt"
DEEPSPEED_TRACKER = "latest"
MAX_TRACKER_BYTES = 1 << 20


class Position(NamedTuple):
    iteration: int
    release: bool = False

    @property
    def name(self) -> str:
        return "release" if self.release else f"iter_{self.iteration:07d}"


def parse_tracker(content: bytes, path: str) -> Position:
    try:
        if len(content) > MAX_TRACKER_BYTES:
            raise ValueError(f"it exceeds the limit of {MAX_TRACKER_BYTES >> 20} MiB")
        if not content.strip():
            raise ValueError("it is empty")
        position = _from_text(content) if path.endswith(TEXT_TRACKER) else _from_state(content)
        if abs(position.iteration) >= 1 << 63:
            raise ValueError("its iteration exceeds the limit of 2^63")
        return position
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
    """Not by `torch.load`, which allocates whatever the pickle asks for even with `weights_only`."""
    archive = in_memory(content)
    archive.check()
    state = archive.load_small(_stand_in)

    def number(value: object) -> int:
        if isinstance(value, _Tensor):
            dtype, key = value.dtype or value.storage[1], value.storage[2]
            if type(key) is not str or not is_shape(value.shape) or math.prod(value.shape) != 1:
                raise ValueError("its step is not one number")
            start, nbytes, _ = archive.records[f"data/{key}"]
            values = torch.frombuffer(bytearray(content[start : start + nbytes]), dtype=dtype)
            value = values[range(len(values))[value.offset]].item()
        if not isinstance(value, int | float | str):
            raise ValueError("its step is not one number")
        return int(value)

    if type(state) is not dict or "step" not in state:
        raise ValueError("it holds no step")
    return Position(number(state["step"]), bool(number(state.get("release") or 0)))


class _Tensor:
    __slots__ = ("dtype", "offset", "shape", "storage")

    def __init__(self, storage: Any, offset: int, shape: Any, dtype: Any = None) -> None:
        self.storage, self.offset, self.shape, self.dtype = storage, offset, shape, dtype

    def __setstate__(self, state: object) -> None:
        raise ValueError("a tensor has a state")


def _stand_in(module: str, name: str) -> object:
    if module.partition(".")[0] not in ("torch", "collections"):
        raise ValueError(f"it names {module}.{name}, which is no part of a train state")
    known = {
        "OrderedDict": empty_dict,
        "_rebuild_tensor_v2": lambda storage, offset, shape, *rest: _Tensor(storage, offset, shape),
        "_rebuild_tensor_v3": lambda storage, offset, shape, *rest: _Tensor(storage, offset, shape, rest[3]),
    }
    return known.get(name) or dtype_named(module, name) or Inert
