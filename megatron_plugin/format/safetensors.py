"""The header of a safetensors file. The tensors' bytes follow it without gaps, and without a checksum."""

import json
import math
import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..errors import DamagedCheckpointError, describe

SUFFIX = ".safetensors"
RESERVED_KEY = "__metadata__"
ALIGNMENT = 8
MAX_HEADER_BYTES = 100_000_000  # This is the library's own limit.
# Parsed JSON takes memory by the value. This allows about 300,000 tensors.
_MAX_HEADER_VALUES = 3_000_000
_MAX_DIMENSIONS = 64
_LENGTH = struct.Struct("<Q")

# In the library's order, the widest first. Only such an order aligns every element.
_CODES = {
    "uint64": "U64",
    "int64": "I64",
    "float64": "F64",
    "complex64": "C64",
    "float32": "F32",
    "uint32": "U32",
    "int32": "I32",
    "bfloat16": "BF16",
    "float16": "F16",
    "uint16": "U16",
    "int16": "I16",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}
CODES: dict[torch.dtype, str] = {
    vars(torch)[name]: code for name, code in _CODES.items() if name in vars(torch)
}
_DTYPES = {code: dtype for dtype, code in CODES.items()}
_ORDER = {dtype: place for place, dtype in enumerate(CODES)}


class StoredTensor(NamedTuple):
    dtype: torch.dtype | None  # None for a packed one, such as F4
    shape: tuple[int, ...]
    offset: int  # in the file
    nbytes: int


def place_in_file(name: str, dtype: torch.dtype) -> tuple[int, str]:
    """A key for sorting tensors as the library does."""
    return _ORDER[dtype], name


def header(
    tensors: Iterable[tuple[str, torch.dtype, Sequence[int]]],
    metadata: Mapping[str, str] | None,
    padding: Callable[[int], int] = lambda file_size: 0,
) -> bytes:
    """All that precedes the values, which follow in this order. `padding` may add a multiple of 8 bytes."""
    entries: dict[str, object] = {} if metadata is None else {RESERVED_KEY: metadata}
    end = 0
    for name, dtype, shape in tensors:
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": CODES[dtype], "shape": list(shape), "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % ALIGNMENT)
    text += b" " * padding(_LENGTH.size + len(text) + end)
    return _LENGTH.pack(len(text)) + text


def read_header(read: Callable[[int, int], bytes | memoryview], size: int) -> dict[str, StoredTensor]:
    """List a file's tensors in its order. Raises `DamagedCheckpointError` unless they fill it exactly."""
    try:
        if size < _LENGTH.size:
            raise ValueError(f"it has only {size} bytes")
        (length,) = _LENGTH.unpack(read(0, _LENGTH.size))
        if length > min(MAX_HEADER_BYTES, size - _LENGTH.size):
            raise ValueError(f"its header's length, {length}, exceeds the file or the limit of 100 MB")
        entries = _parse(bytes(read(_LENGTH.size, length)))
        return _in_order(entries, _LENGTH.size + length, size)
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        raise DamagedCheckpointError(f"not a valid safetensors file ({describe(error)[:300]})") from None


def _parse(text: bytes) -> dict[str, Any]:
    if sum(map(text.count, (b",", b"[", b"{"))) > _MAX_HEADER_VALUES:
        raise ValueError(f"its header exceeds the limit of {_MAX_HEADER_VALUES} values")
    if not isinstance(entries := json.loads(text.decode()), dict):
        raise ValueError("its header is no JSON object")
    metadata = entries.pop(RESERVED_KEY, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata is not made of strings")
    return entries


def _in_order(entries: dict[str, Any], first: int, size: int) -> dict[str, StoredTensor]:
    tensors = {name: _tensor(name, entry, first) for name, entry in entries.items()}
    names, end = sorted(tensors, key=lambda name: tensors[name][2:]), first
    for name in names:
        if tensors[name].offset != end:
            raise ValueError(f"{name} does not begin where the tensor before it ends")
        end += tensors[name].nbytes
    if end != size:
        raise ValueError(f"it has {size} bytes, but its header describes {end}")
    return {name: tensors[name] for name in names}


def _tensor(name: str, entry: Any, first: int) -> StoredTensor:
    code, shape, (start, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
    is_plain = isinstance(code, str) and isinstance(shape, list) and len(shape) <= _MAX_DIMENSIONS
    if not is_plain or not all(type(n) is int and 0 <= n < 1 << 63 for n in (*shape, start, end)):
        raise ValueError(f"{name} has an impossible dtype, shape or offset")
    dtype = _DTYPES.get(code)
    if not dtype and not code.startswith(("F4", "F6")):
        raise ValueError(f"{name} has the unknown dtype {code}")
    if end < start or (dtype and math.prod(shape) * dtype.itemsize != end - start):
        raise ValueError(f"the bytes of {name} don't fit its shape")
    return StoredTensor(dtype, tuple(shape), first + start, end - start)
