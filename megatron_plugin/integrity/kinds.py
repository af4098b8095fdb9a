"""Tells what format a file or directory has, and one save of it from another."""

import os

from ..errors import DamagedCheckpointError
from ..format.manifest import STEP_MANIFEST
from ..format.metadata import METADATA
from ..format.names import LEGACY_RANK_PREFIX, NEMO_MARKER, NEMO_WEIGHTS
from ..stores import Store, store_at
from ..util.paths import is_url
from .formats.base import Candidate, CheckpointFormat, DetectedCheckpoint, digest
from .formats.dcp import DCP, holds_shards
from .formats.deepspeed import DEEPSPEED
from .formats.hugging_face import HUGGING_FACE
from .formats.json_state import JSON_STATE
from .formats.megatron_legacy import MEGATRON_LEGACY
from .formats.step import STEP
from .formats.torch_file import SAFETENSORS_FILE, TORCH_FILE
from .formats.verl_fsdp import VERL_FSDP
from .formats.verl_step import VerlStep
from .formats.zarr import ZARR, says_zarr

__all__ = ["MISSING", "UNKNOWN", "find", "fingerprint", "holds_shards", "says_zarr"]

VERL_STEP = VerlStep("a step of verl", find=lambda run, name: find(run, name))
# The first that claims a path has it.
_OF_DIRECTORIES = (STEP, ZARR, HUGGING_FACE, DCP, MEGATRON_LEGACY, VERL_FSDP, DEEPSPEED, VERL_STEP)
_FORMATS = (*_OF_DIRECTORIES, JSON_STATE, SAFETENSORS_FILE, TORCH_FILE)
MISSING = CheckpointFormat("missing")
# What no format claims is never judged, and never deleted.
UNKNOWN = CheckpointFormat("in a format that we don't know", is_checkable=False)


def find(run: Store, name: str) -> DetectedCheckpoint:
    store = run.child(name)
    if (entries := store.entries()) is None and not run.exists(name):
        return DetectedCheckpoint(MISSING, run)
    candidate = Candidate(run, name, run if entries is None else store, entries)
    is_plain = entries and not holds_shards(entries) and STEP_MANIFEST not in entries
    if is_plain and (inner := _nemos_weights(candidate)):
        candidate = inner
    claims = (kind.detect(candidate) for kind in _FORMATS)
    found = next(filter(None, claims), DetectedCheckpoint(UNKNOWN, candidate.data, candidate.entries or {}))
    return found._replace(marker=_marker(run, name))


def fingerprint(run: Store, name: str) -> str | None:
    """Differs from save to save, and survives a copy. None for one that was never committed."""
    try:
        return digest(run, f"{name}/{METADATA}")  # spares a listing of every rank's files
    except DamagedCheckpointError:
        found = find(run, name)
    try:
        return found.kind.fingerprint(found)
    except DamagedCheckpointError:
        return None


def _nemos_weights(outer: Candidate) -> Candidate | None:
    """An empty `weights/` among somebody's other files does not make those a save that was killed."""
    entry = (outer.entries or {}).get(NEMO_WEIGHTS)
    if not entry or not entry.is_directory:
        return None
    entries = (store := outer.data.child(NEMO_WEIGHTS)).entries() or {}
    return outer._replace(data=store, entries=entries) if entries else None


def _marker(run: Store, name: str) -> str | None:
    folder, name = os.path.split(run.path_of(name).removesuffix("/."))
    if name == NEMO_WEIGHTS:
        folder, name = os.path.split(folder)
    if os.path.basename(folder).startswith(LEGACY_RANK_PREFIX):
        folder = os.path.dirname(folder)
    marker = name.removesuffix(".ckpt").removesuffix("-EMA") + NEMO_MARKER
    fits = len(os.fsencode(marker)) <= 255
    holder = store_at(folder, run.timeout) if fits and folder.count("/") > is_url(folder) else None
    return marker if holder and holder.exists(marker) else None
