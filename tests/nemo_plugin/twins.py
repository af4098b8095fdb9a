"""Checks of the two checkpoints that NeMo makes of one step, for both NeMo 2 and 3."""

import pickle
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from tests.nemo_plugin.runs import Run


def twins(run: Run) -> tuple[Path, Path]:
    """The newest top-k checkpoint, and `-last`."""
    return run.last.with_name(run.last.name.replace("-last", "")), run.last


def inodes(checkpoint: Path) -> set[int]:
    found = {path.stat().st_ino for path in checkpoint.rglob("*.distcp")}
    assert len(found) >= 2, "each rank has a file"
    return found


def assert_written(run: Run, pattern: list[bool]) -> None:
    """Which saves wrote tensors, by the file layer's count. Each record must say the same."""
    saves = run.succeeded().log("save")
    written = [run.written_to(save["path"]) for save in saves]
    assert [nbytes > 0 for nbytes in written] == pattern
    assert [save["bytes"] for save in saves] == written
    assert all(save[key] > 0 for save in saves for key in ("blocked_s", "durable_s", "stage_s", "write_s"))
    assert not list(run.checkpoints.rglob("*.fast-ckpt-tmp"))


def differences(one: Path, other: Path) -> list[float]:
    """Between the values that torch's own reader finds in them."""
    first, second = _tensors(one), _tensors(other)
    gaps = torch.cat([(second[key].double() - first[key].double()).flatten() for key in first])
    return [round(gap, 3) for gap in gaps[gaps != 0].tolist()]


def _tensors(checkpoint: Path) -> dict[str, torch.Tensor]:
    (metadata,) = checkpoint.rglob(".metadata")
    items = pickle.loads(metadata.read_bytes()).state_dict_metadata.items()
    state = {key: torch.empty(i.size, dtype=i.properties.dtype) for key, i in items if hasattr(i, "size")}
    dcp.load(state, checkpoint_id=metadata.parent, no_dist=True)
    return state
