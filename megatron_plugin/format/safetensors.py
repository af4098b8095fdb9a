"""The header of a safetensors file, and the index of several."""

import json
import math
import struct
from collections.abc import Mapping

import torch

from .layout import PAGE

SUFFIX = ".safetensors"
INDEX_FILE = f"model{SUFFIX}.index.json"
RESERVED_KEY = "__metadata__"
MAX_TENSORS_PER_FILE = 20_000  # the library refuses a header over 100 MB

_CODES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    "bfloat16": "BF16",
    "bool": "BOOL",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
_ALIGNMENT = 8


def code_of(dtype: torch.dtype) -> str | None:
    return _CODES.get(str(dtype).removeprefix("torch."))


def header(tensors: Mapping[str, tuple[torch.dtype, tuple[int, ...]]]) -> bytes:
    """For values that follow in this order. Where alignment allows, the file then ends on a page."""
    entries: dict[str, object] = {RESERVED_KEY: {"format": "pt"}}
    end = 0
    for key, (dtype, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[key] = {"dtype": code_of(dtype), "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT if end % _ALIGNMENT else -(8 + len(text) + end) % PAGE)
    return struct.pack("<Q", len(text)) + text


def index(files_by_key: Mapping[str, str], nbytes: int) -> bytes:
    document = {"metadata": {"total_size": nbytes}, "weight_map": files_by_key}
    return json.dumps(document, indent=2, sort_keys=True).encode() + b"\n"
