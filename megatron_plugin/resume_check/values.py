"""Takes a nested state apart into named tensors and plain values."""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..integrity.inert_pickle import FileTensor

_PLAIN = (type(None), bool, int, float, str)


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield all that is no container, with its dotted name. A list of plain values is one leaf."""
    if isinstance(value, Mapping):
        items: Any = value.items()
    elif isinstance(value, list | tuple) and not isinstance(value, FileTensor) and not is_plain(value):
        items = enumerate(value)
    else:
        yield name, value
        return
    for key, item in items:
        yield from leaves(item, f"{name}.{key}" if name else str(key))


def is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, _PLAIN) for item in value)
    return isinstance(value, _PLAIN)


def plain_values(state: Any, name: str = "") -> dict[str, object]:
    """Return copies of the plain values in `state`. A tensor of one element counts as its number."""
    found = {}
    for key, value in leaves(state, name):
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            value = value.item()
        if is_plain(value):
            found[key] = tuple(value) if isinstance(value, list) else value
    return found


def is_same(live: object, saved: object) -> bool:
    if isinstance(live, list | tuple) and isinstance(saved, list | tuple):
        return len(live) == len(saved) and all(map(is_same, live, saved))
    return bool(live == saved or (live != live and saved != saved))  # NaN is not equal to itself.


def shown(value: object) -> str:
    return reprlib.repr(value)
