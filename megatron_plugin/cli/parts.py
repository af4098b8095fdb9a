"""Finds what a resume may need besides the checkpoints themselves, so that `verify` passes over none of it.

A trainer's step is often more than one checkpoint: a loader's state or safetensors may lie beside the shards.

- In a step that holds a checkpoint, every other file counts, except configuration, tokenizers and logs.
  `torch.save` and safetensors files are checked, `trainer_state.json` and `training_info.json` must parse,
  and the rest is `unknown`.
- A step without a checkpoint is checked by its files if it has safetensors. Otherwise it is `unfinished` if
  it is empty, and `unknown` if not.
- Inside a checkpoint, other DCP directories, `.pt`, `.pth` and `.ckpt` files and safetensors count, except
  in verl's `huggingface/` and `lora_adapter/`.
- Elsewhere, `.ckpt` files, safetensors, and `.pt` and `.pth` files that name a step count.
"""

import collections
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..format import safetensors
from ..format.metadata import METADATA
from ..format.names import NEMO_MARKER
from ..format.trackers import STATE_TRACKER
from ..integrity.formats.base import DetectedCheckpoint
from ..integrity.formats.dcp import ASSETS
from ..integrity.formats.json_state import JSON_STATE_FILES
from ..integrity.formats.torch_file import TORCH_SUFFIXES
from ..integrity.formats.verl_step import VERL_LOADER_STATE
from ..runs.steps import step_directory, step_named
from ..stores.base import Entry
from .place import Place, natural_order

# Configuration, tokenizers, logs and markers hold no training state.
_NO_STATE = (
    *(".json", ".jsonl", ".yaml", ".yml", ".toml", ".txt", ".md", ".py", ".log", ".csv"),
    *(".jinja", ".model", ".tiktoken", NEMO_MARKER, "latest", STATE_TRACKER),
)
_LEVELS_INSIDE = 3


class Listing(NamedTuple):
    """A directory that was searched for checkpoints."""

    place: Place
    checkpoints: Sequence[Place]
    others: Mapping[str, Entry]  # all else that is in it


def parts_beside(top: Place, listings: Sequence[Listing]) -> list[Place]:
    """In a step that has a checkpoint, the other files. A step without one is itself a part."""
    parts, by_step = list[Place](), collections.defaultdict[str, list[Listing]](list)
    steps = {_step_of(place, top) for listing in listings for place in (listing.place, *listing.checkpoints)}
    # A directory that holds steps is a run, even if it is named like a step.
    runs = {folder for step in steps if step for folder in _folders_above(step)}
    for listing in listings:
        if (step := _step_of(listing.place, top)) and step not in runs:
            by_step[step].append(listing)
        else:
            names = [name for name in _files(listing.others) if _is_step_or_weights(name)]
            parts += map(listing.place.child, names)
    for inside in by_step.values():
        files = [one.place.child(name) for one in inside for name in _files(one.others) if _has_state(name)]
        is_rotated = files and all(VERL_LOADER_STATE.fullmatch(file.name) for file in files)
        has_weights = any(file.name.endswith(safetensors.SUFFIX) for file in files)
        if is_rotated or has_weights or any(listing.checkpoints for listing in inside):
            parts += files
        else:
            parts.append(min((listing.place for listing in inside), key=lambda place: len(place.path)))
    return sorted(parts, key=lambda part: natural_order(part.path))


def parts_inside(place: Place, found: DetectedCheckpoint) -> list[Place]:
    """The checkpoints and the files with training state in a directory that its own format does not cover."""
    if not found.names or not found.kind.is_checkable:
        return []
    own = [*found.kind.covered(found), *ASSETS]
    covered = {found.data.path_of(name) for name in own} | {place.store.path_of(name) for name in ASSETS}

    def search(folder: Place, entries: Mapping[str, Entry], levels: int) -> Iterator[Place]:
        for name, entry in sorted(entries.items()):
            if name.startswith(".") or folder.store.path_of(name) in covered:
                continue
            child = folder.child(name)
            if not entry.is_directory:
                if name.endswith((*TORCH_SUFFIXES, safetensors.SUFFIX)) or name in JSON_STATE_FILES:
                    yield child
            elif child.store.path == found.data.path:
                yield from search(child, found.names, levels)
            elif levels and not entry.is_link:
                inner = child.store.entries() or {}
                yield from [child] if METADATA in inner else search(child, inner, levels - 1)

    entries = found.names if found.data.path == place.store.path else place.store.entries() or {}
    return list(search(place, entries, _LEVELS_INSIDE))


def _step_of(place: Place, top: Place) -> str | None:
    """A name above the path that the user gave says nothing about what is in it."""
    found = step_directory(place.store.path)
    return found.path if found and len(found.path) >= len(top.store.path) else None


def _folders_above(path: str) -> Iterator[str]:
    while (folder := os.path.dirname(path)) != path:
        yield (path := folder)


def _files(entries: Mapping[str, Entry]) -> list[str]:
    return [name for name, entry in entries.items() if not entry.is_directory and not name.startswith(".")]


def _is_step_or_weights(name: str) -> bool:
    is_step = name.endswith(TORCH_SUFFIXES) and step_named(name) is not None
    return is_step or name.endswith(safetensors.SUFFIX)


def _has_state(name: str) -> bool:
    return name in JSON_STATE_FILES or not name.endswith(_NO_STATE)
