"""What a checkpoint holds and where, and the limits that each entry must keep."""

import math
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..errors import DamagedCheckpointError
from .names import ARGUMENTS_PREFIX, COMMON_KEY, LIGHTNING_PREFIX

_MAX_NAME_LENGTH = 4096
_MAX_DIMENSIONS = 64
_MAX_EQUAL_HASHES = 100
_INT64_END = 1 << 63


class Extent(NamedTuple):
    file: str
    offset: int
    length: int
    transformed: bool = False  # compressed by a DCP extension, which only torch's reader undoes


class Chunk(NamedTuple):
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    extent: Extent


class TensorEntry(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    chunks: dict[tuple[int, ...], Chunk]  # by their offsets


@dataclass(frozen=True)
class Index:
    tensors: dict[str, TensorEntry]
    objects: dict[str, Extent]
    file_ends: dict[str, int]  # how long each data file must be at least
    save_id: str | None
    transformed: bool


def abridged(index: Index) -> Index:
    """Only what decides whether a checkpoint's structure is whole.

    That is each file's last item, the common state, and an item of each kind that shows who saved it.
    """
    last: dict[str, tuple[int, str, Chunk | None]] = {}

    for key, entry in index.tensors.items():
        for chunk in entry.chunks.values():
            name, offset, length, _ = chunk.extent
            if name not in last or offset + length > last[name][0]:
                last[name] = (offset + length, key, chunk)
    for key, (name, offset, length, _) in index.objects.items():
        if name not in last or offset + length > last[name][0]:
            last[name] = (offset + length, key, None)

    kept = [(key, chunk) for _, key, chunk in last.values()]
    if lightnings := next((key for key in index.tensors if key.startswith(LIGHTNING_PREFIX)), None):
        kept.append((lightnings, next(iter(index.tensors[lightnings].chunks.values()))))
    if arguments := next((key for key in index.objects if key.startswith(ARGUMENTS_PREFIX)), None):
        kept.append((arguments, None))
    if COMMON_KEY in index.objects:
        kept.append((COMMON_KEY, None))
    tensors, objects = dict[str, TensorEntry](), {}
    for key, held in kept:
        if held:
            tensors.setdefault(key, index.tensors[key]._replace(chunks={})).chunks[held.offsets] = held
        else:
            objects[key] = index.objects[key]
    ends = {name: end for name, (end, _, _) in last.items()}
    return Index(tensors, objects, ends, index.save_id, index.transformed)


def check_extent(extent: Extent) -> Extent:
    name, offset, length, _ = extent
    if not (type(offset) is type(length) is int and 0 <= offset < _INT64_END and 0 <= length < _INT64_END):
        raise ValueError(f"an item of {_shown(name)} has offset {_shown(offset)} and length {_shown(length)}")
    return extent


def check_name(name: object) -> None:
    if not isinstance(name, str) or "\0" in name or os.path.isabs(name) or ".." in name.split("/"):
        raise DamagedCheckpointError(f"the file name {_shown(name)} leaves the checkpoint's directory")
    if len(name) > _MAX_NAME_LENGTH:
        raise DamagedCheckpointError(f"a file name exceeds the limit of {_MAX_NAME_LENGTH} characters")
    try:
        os.fsencode(name)
    except UnicodeError:
        raise DamagedCheckpointError(f"no file can have the name {_shown(name)}") from None


def is_shape(sizes: Any) -> bool:
    return is_point(sizes) and math.prod(filter(None, sizes)) < _INT64_END


def is_point(numbers: object) -> bool:
    if type(numbers) is not tuple or len(numbers) > _MAX_DIMENSIONS:
        return False
    return all(type(number) is int and 0 <= number < _INT64_END for number in numbers)


def _shown(value: object) -> str:
    """Never a container's repr, which expands whatever is shared."""
    if isinstance(value, str):
        return repr(value[:200])
    small = isinstance(value, int | float) and abs(value) < 1e30
    return repr(value) if small or value is None else f"<{type(value).__name__}>"


class Checked:
    """Tuples that were found valid. Ones made to hash alike would make every lookup slow."""

    def __init__(self) -> None:
        self.values, self._hashes = set[object](), set[int]()

    def add(self, value: object) -> None:
        self.values.add(value)
        self._hashes.add(hash(value))
        if len(self.values) - len(self._hashes) > _MAX_EQUAL_HASHES:
            raise ValueError(f"its shards exceed the limit of {_MAX_EQUAL_HASHES} with equal hashes")


def check_key(key: object) -> None:
    if type(key) is not str or len(key) > _MAX_NAME_LENGTH:
        raise ValueError(f"a key is not text within the limit of {_MAX_NAME_LENGTH} characters")


def check_box(key: str, shape: tuple[int, ...], offsets: Any, sizes: Any) -> None:
    if not (is_point(offsets) and is_point(sizes)):
        raise outside(key)
    for whole, offset, size in zip(shape, offsets, sizes, strict=True):
        if size and offset + size > whole:
            raise outside(key)


def outside(key: str) -> ValueError:
    return ValueError(f"a shard of {key} lies outside the tensor")


def check_shape(key: str, shape: Any) -> None:
    if not is_shape(shape):
        raise ValueError(
            f"{key} has no shape within the limit of {_MAX_DIMENSIONS} dimensions and 2^63 elements"
        )
