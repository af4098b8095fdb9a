"""An `Index` as JSON in columns, which reads many times as fast as the pickle that says the same.

In `.metadata`, torch's pickle is followed by these parts. Numbers are little-endian.

- The full table, which has the pickle's entries.
- The abridged table, which has only each file's last item and the common state.
- The lengths of the two tables, 8 bytes each, and the text `fast-ckpt tables 1`.
- The text `fast-ckpt crc32`, and the CRC-32 of all that comes before it.
"""

import itertools
import json
import operator
from collections.abc import Sequence
from typing import Any

import torch

from .entries import (
    Checked,
    Chunk,
    Extent,
    Index,
    TensorEntry,
    check_box,
    check_extent,
    check_key,
    check_name,
    check_shape,
)
from .tensors import Box

# What tensors that differ only in name and place share: dtype, shape, and each shard's box.
Form = tuple[torch.dtype, tuple[int, ...], tuple[Box, ...]]
_box = operator.itemgetter(0, 1)
_new = tuple.__new__  # a named tuple's own constructor takes twice as long


def form_of(entry: TensorEntry) -> Form:
    return entry.dtype, entry.shape, tuple(map(_box, entry.chunks.values()))


def encode(index: Index) -> tuple[bytes, list[str]]:
    """All but its `ending`, and the files that it numbers. Raises `ValueError` if `decode` would."""
    forms: dict[Form, int] = {}
    numbers = [forms.setdefault(form_of(entry), len(forms)) for entry in index.tensors.values()]
    listed = [(str(dtype).removeprefix("torch."), shape, boxes) for dtype, shape, boxes in forms]
    _check_keys([*index.tensors, *index.objects])
    for form in listed:
        _checked_form(*form)
    extents = [chunk.extent for entry in index.tensors.values() for chunk in entry.chunks.values()]
    extents += index.objects.values()
    files: dict[str, int] = {}
    columns = {
        "file": [files.setdefault(extent[0], len(files)) for extent in extents],
        "offset": [extent[1] for extent in extents],
        "length": [extent[2] for extent in extents],
        "form": numbers,
        "forms": listed,
        "tensors": list(index.tensors),
        "objects": list(index.objects),
    }
    return _json(columns).removesuffix(b"}"), list(files)


def ending(files: Sequence[str], save_id: str | None) -> bytes:
    """The columns that differ between two saves of one plan."""
    return b"," + _json({"files": files, "save_id": save_id}).removeprefix(b"{")


def _json(columns: dict[str, Any]) -> bytes:
    return json.dumps(columns, separators=(",", ":")).encode()


def decode(content: memoryview) -> Index:
    """Holds it to the limits of a pickle's entries. A malformed one may raise anything."""
    columns = json.loads(str(content, "ascii"))
    files, keys, object_keys = columns["files"], columns["tensors"], columns["objects"]
    for name in files:
        check_name(name)
    _check_keys(keys + object_keys)
    forms = [_checked_form(*form) for form in columns["forms"]]
    names, offsets, lengths = (
        [files[number] for number in columns["file"]],
        columns["offset"],
        columns["length"],
    )
    if set(map(type, offsets + lengths)) - {int}:
        raise ValueError("an offset or a length is not an integer")
    for extreme in (min, max) if names else ():
        check_extent(Extent("its table", extreme(offsets), extreme(lengths)))
    if sum(len(forms[number][2]) for number in columns["form"]) + len(object_keys) != len(names):
        raise ValueError("its table has not one place for each item")
    ends = dict.fromkeys(files, 0)
    for name, offset, length in zip(names, offsets, lengths, strict=True):
        if offset + length > ends[name]:
            ends[name] = offset + length

    extents = map(_new, itertools.repeat(Extent), zip(names, offsets, lengths, itertools.repeat(False)))
    tensors: dict[str, Any] = {}
    for key, number in zip(keys, columns["form"], strict=True):
        dtype, shape, boxes = forms[number]
        chunks = {}
        for corner, sizes in boxes:
            chunks[corner] = _new(Chunk, (corner, sizes, next(extents)))
        tensors[key] = _new(TensorEntry, (dtype, shape, chunks))
    objects: dict[str, Any] = dict(zip(object_keys, extents, strict=True))
    save_id = columns["save_id"]
    return Index(tensors, objects, ends, save_id if isinstance(save_id, str) else None, transformed=False)


def _check_keys(keys: list[Any]) -> None:
    for key in keys if set(map(type, keys)) != {str} else [max(keys, key=len)]:
        check_key(key)


def _checked_form(name: str, shape: Any, boxes: Any) -> Form:
    dtype, corners = vars(torch).get(name), Checked()
    if not isinstance(dtype, torch.dtype) or not boxes:
        raise ValueError("a tensor has no dtype or no data")
    check_shape("a tensor", shape := tuple(shape))
    boxes = tuple((tuple(corner), tuple(sizes)) for corner, sizes in boxes)
    for corner, sizes in boxes:
        check_box("a tensor", shape, corner, sizes)
        corners.add(corner)
    return dtype, shape, boxes
