"""Finds the checkpoints at a path, at any depth."""

import collections
import errno
import os
import re
from dataclasses import dataclass, field

from ..config import FastCkptConfig
from ..errors import FastCkptError, LoadError
from ..format.names import LEGACY_RANK_PREFIX, NEMO_WEIGHTS
from ..integrity.formats.hugging_face import HUGGING_FACE
from ..integrity.formats.step import STEP
from ..integrity.formats.torch_file import TENSOR_SUFFIXES, holds_tensors
from ..integrity.kinds import MISSING, UNKNOWN, find, holds_shards
from ..runs.namings import MegatronNaming
from ..stores import Store, store_at, why_unserved
from ..stores.base import Entry
from ..util.paths import parent_and_name
from .parts import Listing, parts_beside
from .place import Place, natural_order

_NAMING = MegatronNaming()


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
    parts: list[Place] = field(default_factory=list)  # other files and directories that a resume may need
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
        if not holds_tensors(top.name):
            kinds = ", ".join(TENSOR_SUFFIXES)
            raise FastCkptError(f"{path} is not a checkpoint: give a directory, or a {kinds} file")
        return Discovery(top)
    if holds_shards(entries) or holds_shards(top.store.child(NEMO_WEIGHTS).entries() or ()):
        return Discovery(top)
    is_checkpoint = _is_checkpoint(top, Entry(True, False))
    is_trainers_step = is_checkpoint and find(top.parent, top.name).kind in (STEP, HUGGING_FACE)
    if is_checkpoint and (is_trainers_step or not _children(top.store, top.path, entries)):
        return Discovery(top)
    found = _walk(top)
    if [part.path for part in found.parts] == [top.path]:
        return Discovery(top, unlisted=found.unlisted)
    if not found.directories and not found.parts:
        raise next(iter(found.unlisted.values()), FastCkptError(f"there is no checkpoint in {path}"))
    return found


def _walk(top: Place) -> Discovery:
    """Links are followed last, so that a directory is reported once, and under its own name."""
    found, root, listings = Discovery(), top.store.identity(), list[Listing]()
    seen, pending = set[str](), collections.deque([top])
    while pending:
        place = pending.popleft()
        store, path = place.store, place.path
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
        others = {name: entries[name] for name in entries.keys() - {inner.name for inner in checkpoints}}
        listings.append(Listing(place, checkpoints, others))
        for name in others:
            is_ranks = bool(checkpoints) and name.startswith(LEGACY_RANK_PREFIX)
            if entries[name].is_directory and not name.startswith(".") and not is_ranks:
                add = pending.append if entries[name].is_link else pending.appendleft
                add(place.child(name))
    found.directories.sort(key=lambda directory: natural_order(directory.path))
    found.parts = parts_beside(top, listings)
    return found


def is_within(identity: str, outer: str) -> bool:
    return f"{identity.rstrip('/')}/".startswith(f"{outer.rstrip('/')}/")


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
    others = [
        name for name in sorted(entries.keys() - numbered, key=natural_order) if not name.startswith(".")
    ]
    others = [name for name in others if _is_checkpoint(place(name), entries[name])]
    return [place(name) for name in sorted(numbered, key=natural_order) + others]


def _is_checkpoint(place: Place, entry: Entry) -> bool:
    if place.name.endswith(".ckpt") or not entry.is_directory:
        return place.name.endswith(".ckpt")
    try:
        found = find(place.parent, place.name)
        if found.kind is MISSING:
            return False
        if found.marker or re.fullmatch("iter_[0-9]+", place.name):
            return True
        is_evident = found.kind is not UNKNOWN and found.kind.is_evident(found)
        return is_evident or place.store.exists("context/io.json")
    except LoadError:  # the walk meets it again, and reports it
        return False
