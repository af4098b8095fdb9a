"""Finds the one checkpoint that a path means to `diff` and `export`."""

import contextlib
import os

from ..errors import DamagedCheckpointError, FastCkptError
from ..format import safetensors
from ..integrity.formats.dcp import DCP
from ..integrity.formats.torch_file import holds_tensors
from ..integrity.kinds import VERL_STEP, find
from ..runs.catalog import Catalog
from ..runs.namings import MegatronNaming
from .discover import Discovery, discover, place_of
from .place import Place

_CHOICES_SHOWN = 5


def one_checkpoint(path: str) -> Place:
    """A run stands for the checkpoint that its tracker names."""
    top = place_of(path)
    if top.name and find(top.parent, top.name).kind is VERL_STEP:
        # With Megatron's shards in it, the step stands for those.
        with contextlib.suppress(FastCkptError):
            inner = _chosen(path, discover(path))
            if find(inner.parent, inner.name).kind is DCP:
                return inner
        return top
    try:
        found = discover(path)
    except FastCkptError:
        if not holds_tensor_files(top):
            raise
        return top
    return top if not found.directories and holds_tensor_files(top) else _chosen(path, found)


def holds_tensor_files(place: Place) -> bool:
    """Such as what `save_pretrained` or an export leaves."""
    entries = place.store.entries() or {}
    return any(holds_tensors(name) and not entry.is_directory for name, entry in entries.items())


def _chosen(path: str, found: Discovery) -> Place:
    if found.single:
        return found.single
    if not found.directories:
        return _the_only(path, found.parts, found)
    top = found.directories[0]
    places = [place for directory in found.directories for place in directory.checkpoints]
    if all(directory.path.startswith(os.path.join(top.path, "")) for directory in found.directories[1:]):
        tracked = Catalog(top.store, MegatronNaming()).tracked()
        if tracked.unreadable:
            raise DamagedCheckpointError(f"{min(tracked.unreadable.values())}. Name the checkpoint itself")
        if tracked.newest and (
            not places or MegatronNaming().names(top.store) or tracked.newest == "release"
        ):
            return Place(top.store, tracked.newest, os.path.join(top.path, tracked.newest))
    weights = [part for part in found.parts if part.name.endswith(safetensors.SUFFIX)]
    return _the_only(path, places + weights, found)


def _the_only(path: str, places: list[Place], found: Discovery) -> Place:
    if len(places) != 1 or found.unlisted:
        some = ", ".join(place.path for place in places[-_CHOICES_SHOWN:])
        raise FastCkptError(f"{path} holds {len(places)} checkpoints. Name one, such as {some}")
    return places[0]
