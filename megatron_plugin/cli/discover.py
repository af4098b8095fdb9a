"""Finds the checkpoints at a path: one by itself, a Megatron run's, or a NeMo run's."""

import os
from pathlib import Path

from ..errors import FastCkptError, LoadError
from ..format.names import LEGACY_RANK_PREFIX, NEMO_WEIGHTS
from ..runs.kinds import Kind, find, holds_shards
from ..runs.namings import MegatronNaming
from ..stores.posix import PosixStore

_TORCH_SUFFIXES = (".ckpt", ".pt", ".pth")
_NAMING = MegatronNaming()


def discover(path: Path) -> tuple[list[Path], Path | None]:
    """The checkpoints, and the run's directory if `path` is not one checkpoint."""
    os.stat(path)
    if not path.is_dir():
        if path.suffix not in _TORCH_SUFFIXES:
            raise FastCkptError(
                f"{path} is not a checkpoint: give a directory, or a {', '.join(_TORCH_SUFFIXES)} file"
            )
        return [path], None
    for run in filter(Path.is_dir, (path, path / "checkpoints")):
        names = PosixStore(run).entries() or {}
        if not holds_shards(names) and not holds_shards(PosixStore(run / NEMO_WEIGHTS).entries() or ()):
            found = _children(run)
            if found or any(tracker in names for tracker in _NAMING.trackers):
                return found, run
        if _is_checkpoint(run):
            return [run], None
    raise FastCkptError(f"there is no checkpoint in {path}")


def place_of(path: Path) -> tuple[PosixStore, str]:
    directory, name = os.path.split(PosixStore(path).path)
    return PosixStore(directory), name


def _children(run: Path) -> list[Path]:
    store = PosixStore(run)
    numbered = [run / name for name in sorted(_NAMING.names(store), key=lambda name: (len(name), name))]
    if any(run.glob(f"{LEGACY_RANK_PREFIX}*")) and not numbered:
        return sorted(run.glob(f"{LEGACY_RANK_PREFIX}*/*.ckpt"))  # NeMo's; Megatron's are .pt
    others = sorted(set(run.iterdir()) - set(numbered))
    return numbered + [child for child in others if not child.name.startswith(".") and _is_checkpoint(child)]


def _is_checkpoint(path: Path) -> bool:
    store, name = place_of(path)
    if name.endswith(".ckpt") or not path.is_dir():
        return name.endswith(".ckpt")
    try:
        found = find(store, name)
    except LoadError:  # such as lost+found
        return False
    return (
        holds_shards(found.names)
        or found.kind is not Kind.SHARDS
        or found.marker is not None
        or (path / "context" / "io.json").exists()
        or (name.startswith("iter_") and name[5:].isdigit())
    ) and found.kind is not Kind.MISSING
