"""Finds the checkpoints at a path, at any depth."""

import collections
import errno
import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from ..config import FastCkptConfig
from ..errors import FastCkptError, LoadError
from ..format.names import LEGACY_RANK_PREFIX, NEMO_WEIGHTS
from ..paths import parent_and_name
from ..runs.kinds import Kind, find, holds_shards
from ..runs.namings import MegatronNaming
from ..stores import Store, store_at, why_unserved
from ..stores.base import Entry

_TORCH_SUFFIXES = (".ckpt", ".pt", ".pth")
_NAMING = MegatronNaming()


class Place(NamedTuple):
    """A checkpoint's directory or file."""

    parent: Store
    name: str
    path: str  # starts as the user wrote it

    @property
    def store(self) -> Store:
        return self.parent.child(self.name)


@dataclass
class Directory:
    """One that holds checkpoints or trackers."""

    store: Store
    path: str
    checkpoints: list[Place]


@dataclass
class Discovery:
    single: Place | None = None  # if the path is itself a checkpoint
    directories: list[Directory] = field(default_factory=list)
    unlisted: dict[str, LoadError] = field(default_factory=dict)  # by path


def store_for(path: str) -> Store:
    if not path:
        raise FastCkptError("a path is empty")
    if not (store := store_at(path, FastCkptConfig().timeout)):
        raise FastCkptError(why_unserved(path))
    return store


def place_of(path: str) -> Place:
    store = store_for(path)
    directory, name = parent_and_name(store.path)
    return Place(store_for(directory) if name else store, name, path.rstrip("/") or "/")


def discover(path: str) -> Discovery:
    top = place_of(path)
    if (entries := top.store.entries()) is None:
        if not top.name or not top.parent.exists(top.name):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        if not top.name.endswith(_TORCH_SUFFIXES):
            raise FastCkptError(
                f"{path} is not a checkpoint: give a directory, or a {', '.join(_TORCH_SUFFIXES)} file"
            )
        return Discovery(top)
    if holds_shards(entries) or holds_shards(top.store.child(NEMO_WEIGHTS).entries() or ()):
        return Discovery(top)
    is_checkpoint = _is_checkpoint(top, Entry(True, False))
    if is_checkpoint and not _children(top.store, top.path, entries):
        return Discovery(top)
    found = _walk(top)
    if not found.directories:
        raise next(iter(found.unlisted.values()), FastCkptError(f"there is no checkpoint in {path}"))
    return found


def _walk(top: Place) -> Discovery:
    """Links are followed last, so that a directory is reported once, and under its own name."""
    found, root = Discovery(), top.store.identity()
    seen, pending = set[str](), collections.deque([(top.store, top.path)])
    while pending:
        store, path = pending.popleft()
        try:
            identity = store.identity()
            if identity in seen or (seen and is_within(root, identity)):
                continue
            seen.add(identity)
            checkpoints = _children(store, path, entries := store.entries() or {})
        except LoadError as error:
            found.unlisted[path] = error
            continue
        if checkpoints or any(tracker in entries for tracker in _NAMING.trackers):
            found.directories.append(Directory(store, path, checkpoints))
        for name in entries.keys() - {place.name for place in checkpoints}:
            is_ranks = bool(checkpoints) and name.startswith(LEGACY_RANK_PREFIX)
            if entries[name].is_directory and not name.startswith(".") and not is_ranks:
                add = pending.append if entries[name].is_link else pending.appendleft
                add((store.child(name), os.path.join(path, name)))
    found.directories.sort(key=lambda directory: _natural(directory.path))
    return found


def is_within(identity: str, outer: str) -> bool:
    return f"{identity.rstrip('/')}/".startswith(f"{outer.rstrip('/')}/")


def _natural(path: str) -> list[str]:
    """Step 9 comes before step 10."""
    return [re.sub("[0-9]+", lambda number: number[0].zfill(20), part) for part in path.split("/")]


def _children(run: Store, path: str, entries: dict[str, Entry]) -> list[Place]:
    def place(name: str) -> Place:
        folder, inner = os.path.split(name)
        return Place(run.child(folder) if folder else run, inner, os.path.join(path, name))

    numbered = [
        name for name in entries if entries[name].is_directory and _NAMING.step(run, name) is not None
    ]
    if not numbered and (ranks := sorted(name for name in entries if name.startswith(LEGACY_RANK_PREFIX))):
        files = (f"{rank}/{name}" for rank in ranks for name in sorted(run.child(rank).entries() or ()))
        return [place(name) for name in files if name.endswith(".ckpt")]  # NeMo's; Megatron's are .pt
    others = [name for name in sorted(entries.keys() - numbered, key=_natural) if not name.startswith(".")]
    others = [name for name in others if _is_checkpoint(place(name), entries[name])]
    return [place(name) for name in sorted(numbered, key=_natural) + others]


def _is_checkpoint(place: Place, entry: Entry) -> bool:
    if place.name.endswith(".ckpt") or not entry.is_directory:
        return place.name.endswith(".ckpt")
    try:
        found = find(place.parent, place.name)
        return (
            holds_shards(found.names)
            or found.kind is not Kind.SHARDS
            or found.marker is not None
            or bool(re.fullmatch("iter_[0-9]+", place.name))
            or place.store.exists("context/io.json")
        ) and found.kind is not Kind.MISSING
    except LoadError:  # the walk meets it again, and reports it
        return False
