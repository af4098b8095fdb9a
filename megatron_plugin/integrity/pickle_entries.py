"""Splits what `load_inert` returns into named entries, and hashes those that are no plain tensors."""

import collections
import hashlib
from collections.abc import Iterable
from typing import Any

import torch

from ..format.archive import Archive
from .file_tensors import MAX_NAME_LENGTH
from .inert_pickle import FileTensor, Recorded, is_tensor

_MAX_ENTRIES = 2_000_000  # A few shared lists could otherwise claim any number of names.
_PLAIN = (type(None), bool, int, float, str, bytes, bytearray, torch.dtype)


def named_entries(root: object) -> dict[str, object]:
    """Flatten dicts, and lists that hold tensors or dicts, into dotted names as DCP does.

    Everything in `root` is in exactly one entry. A bad pickle may raise anything.
    """
    entries: dict[str, object] = {}
    uses, above, nests = collections.Counter[str](), set[int](), dict[int, bool]()

    def is_nest(value: object) -> bool:
        if is_tensor(value) or not isinstance(value, dict | list | tuple):
            return False
        if id(value) not in nests:
            nests[id(value)] = False  # It may hold itself.
            if isinstance(value, dict):
                nests[id(value)] = bool(value) and all(isinstance(key, str | int) for key in value)
            else:
                nests[id(value)] = any(is_tensor(item) or is_nest(item) for item in value)
        return nests[id(value)]

    def visit(path: str, value: Any) -> None:
        if is_nest(value) and id(value) not in above:
            above.add(id(value))
            for key, item in dict.items(value) if isinstance(value, dict) else enumerate(value):
                visit(f"{path}.{str(key)[:MAX_NAME_LENGTH]}"[-MAX_NAME_LENGTH:], item)
            above.remove(id(value))
            return
        name = first = path.removeprefix(".")
        while name in entries:  # {"a.b": 1, "a": {"b": 2}} has one name twice.
            uses[first] += 1
            name = f"{first}#{uses[first] + 1}"
        entries[name] = value
        if len(entries) > _MAX_ENTRIES:
            raise ValueError(f"it exceeds the limit of {_MAX_ENTRIES:,} entries")

    visit("", root)
    return entries


class EntryHasher:
    """Hashes entries of `archive`, with the bytes of the storages in them, whatever those are called."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self._storages: dict[str, bytes] = {}
        self._known: dict[
            int, tuple[object, bytes]
        ] = {}  # It keeps each value, so that its id stays its own.

    def digest(self, value: object) -> bytes:
        if id(value) not in self._known:
            self._known[id(value)] = value, f"the enclosing {type(value).__name__}".encode()
            self._known[id(value)] = value, _hash(type(value).__name__, self._parts(value))
        return self._known[id(value)][1]

    def _parts(self, value: object) -> Iterable[bytes]:
        if isinstance(value, _PLAIN):
            return [repr(value).encode()]
        if isinstance(value, FileTensor):
            return [self._storage(value.member), *map(self.digest, value._replace(member=""))]
        if isinstance(value, Recorded):
            if members := _members_of_set(value):
                return sorted(map(self.digest, members))
            return [self.digest(value.origin), *map(self.digest, value.steps)]
        if isinstance(value, type) and issubclass(value, Recorded):
            return [self.digest(value.origin)]
        if isinstance(value, dict):
            return [self.digest(part) for pair in dict.items(value) for part in pair]
        if isinstance(value, set | frozenset):
            return sorted(map(self.digest, value))
        if isinstance(value, list | tuple):
            is_storage = len(value) == 5 and value[0] == "storage" and isinstance(value[2], str)
            if is_storage and (member := f"data/{value[2]}") in self._archive.records:
                return [self.digest(value[1]), self._storage(member)]
            return list(map(self.digest, value))
        return []  # It is one of `load_inert`'s own functions.

    def _storage(self, member: str) -> bytes:
        if member not in self._storages:
            self._storages[member] = _hash("storage", self._archive.pieces(member))
        return self._storages[member]


def _members_of_set(value: Recorded) -> list[object] | None:
    """Protocol 2 saves a set as a call with a list, whose order differs from process to process."""
    if value.origin[0] not in ("builtins", "__builtin__") or value.origin[1] not in ("set", "frozenset"):
        return None
    match value.steps:
        case [("new", ((list(members),), _))]:
            return members
    return None


def _hash(kind: str, parts: Iterable[bytes | memoryview]) -> bytes:
    digest = hashlib.sha256(f"{kind}:".encode())
    for part in parts:
        digest.update(part)
    return digest.digest()
