"""Lists the tensors of a `torch.save` file, and finds its counters, without running its pickle."""

import itertools
import pickletools
from typing import Any

from ..format.archive import Archive
from ..stores.base import Input
from .inert_pickle import MAX_PICKLE_BYTES, FileTensor, load_inert

__all__ = ["MAX_NAME_LENGTH", "FileTensor", "file_tensors", "number_after"]

MAX_NAME_LENGTH = 1000


def file_tensors(archive: Archive) -> dict[str, FileTensor]:
    """Those in dicts, lists and tuples by dotted name, others by member. A bad pickle may raise anything."""
    root, made = load_inert(archive)
    tensors, seen = {}, set()
    pending: list[tuple[str, Any]] = [("", root)]
    while pending:
        name, value = pending.pop()
        if isinstance(value, FileTensor):
            tensors[name.removeprefix(".")] = value
        elif isinstance(value, dict | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            for key, item in dict.items(value) if isinstance(value, dict) else enumerate(value):
                label = str(key)[:MAX_NAME_LENGTH] if isinstance(key, str | int) else "?"
                pending.append((f"{name}.{label}"[-MAX_NAME_LENGTH:], item))
    named = {tensor.member for tensor in tensors.values()}
    return tensors | {member: tensor for member, tensor in made.items() if member not in named}


def number_after(file: Input, key: str) -> int | None:
    """The whole number that is saved under `key`, if there is one."""
    offset, nbytes, _ = file.archive(0, file.size).records["data.pkl"]
    pickled = bytes(file.read(offset, min(nbytes, MAX_PICKLE_BYTES)))
    values = (value for code, value, _ in pickletools.genops(pickled) if "PUT" not in code.name)
    number = next((b for a, b in itertools.pairwise(values) if a == key), None)
    return number if isinstance(number, int) else None
