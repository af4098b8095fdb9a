"""Finds the checkpoints at a path: one by itself, a Megatron run's, or a NeMo run's."""

import os
from pathlib import Path
from typing import NamedTuple

from ..errors import FastCkptError
from ..format.metadata import DATA_SUFFIX, METADATA
from ..format.trackers import STATE_TRACKER, TEXT_TRACKER
from ..runs import trackers
from ..runs.checkup import COMMON_FILE, FORMAT_FILE

_TORCH_SUFFIXES = (".ckpt", ".pt", ".pth")
_NEMO_WEIGHTS, _NEMO_MARKER = "weights", "-unfinished"
_LEGACY_RANK_DIRECTORY = "mp_rank_*"


class Found(NamedTuple):
    path: Path
    data: Path  # the directory that should hold `.metadata`
    torch_files: list[Path]  # where there are any, they are the checkpoint
    marker: Path | None  # NeMo's sign that the save, or a deletion, did not end


def discover(path: Path) -> tuple[list[Found], Path | None]:
    """The checkpoints, and the run's directory if `path` is not one checkpoint."""
    os.stat(path)
    if not path.is_dir():
        if path.suffix not in _TORCH_SUFFIXES:
            raise FastCkptError(
                f"{path} is not a checkpoint: give a directory, or a {', '.join(_TORCH_SUFFIXES)} file"
            )
        return [_found(path)], None
    for run in (path, path / "checkpoints"):
        if run.is_dir() and _holds_shards(run):
            return [_found(run)], None
        if run.is_dir() and not _holds_shards(run / _NEMO_WEIGHTS):
            found = [_found(child) for child in _children(run)]
            has_tracker = any(os.path.lexists(run / name) for name in (TEXT_TRACKER, STATE_TRACKER))
            if found or has_tracker:
                return found, run
        if _is_checkpoint(run):
            return [_found(run)], None
    raise FastCkptError(f"there is no checkpoint in {path}")


def _children(run: Path) -> list[Path]:
    numbered = [run / position.name for position in reversed(trackers.positions(str(run)))]
    if any(run.glob(_LEGACY_RANK_DIRECTORY)) and not numbered:
        return sorted(run.glob(f"{_LEGACY_RANK_DIRECTORY}/*.ckpt"))  # NeMo's; Megatron's are .pt
    others = [
        child
        for child in sorted(run.iterdir())
        if child not in numbered and not child.name.startswith(".") and _is_checkpoint(child)
    ]
    return numbered + others


def _is_checkpoint(path: Path) -> bool:
    if not os.access(path, os.R_OK):  # such as lost+found
        return False
    if not path.is_dir():
        return path.suffix == ".ckpt"
    path = Path(os.path.abspath(path))
    return (
        _holds_shards(path)
        or _holds_shards(path / _NEMO_WEIGHTS)
        or any(path.glob(f"{_LEGACY_RANK_DIRECTORY}/*.pt"))
        or _marker(path) is not None
        or path.suffix == ".ckpt"
        or (path / "context" / "io.json").exists()
        or (path.name.startswith("iter_") and path.name[5:].isdigit())
    )


def _holds_shards(directory: Path) -> bool:
    return (
        os.path.lexists(directory / METADATA)
        or any(directory.glob(f"*{DATA_SUFFIX}"))
        or all(os.path.lexists(directory / name) for name in (FORMAT_FILE, COMMON_FILE))
    )


def _marker(path: Path) -> Path | None:
    path = Path(os.path.abspath(path))
    if path.name == _NEMO_WEIGHTS:
        path = path.parent
    folder = path.parent.parent if path.parent.match(_LEGACY_RANK_DIRECTORY) else path.parent
    marker = folder / (path.name.removesuffix(".ckpt").removesuffix("-EMA") + _NEMO_MARKER)
    return marker if os.path.lexists(marker) else None


def _found(path: Path) -> Found:
    if not path.is_dir():
        return Found(path, path.parent, [path], _marker(path))
    if _holds_shards(path):
        return Found(path, path, [], _marker(path))
    data = path / _NEMO_WEIGHTS if (path / _NEMO_WEIGHTS).is_dir() else path
    return Found(path, data, sorted(path.glob(f"{_LEGACY_RANK_DIRECTORY}/*.pt")), _marker(path))
