"""What the scripts here share: `SCRIPT RUN VALUES save|resume [MODE]`. None of them names the plugin.

A saving job trains past its last save, so an async save that kept the live tensors would be wrong.
Each rank leaves in VALUES what it held at the last save, or what it holds after resuming.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._pytree import keystr, tree_flatten_with_path

STEPS, INTERVAL, LAST_SAVE = range(1, 24), 10, 20


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("run", type=Path)
    parser.add_argument("values", type=Path)
    parser.add_argument("action", choices=["save", "resume"])
    parser.add_argument("mode", nargs="?")
    return parser.parse_args()


def network(action: str) -> torch.nn.Sequential:
    """Its rows don't divide evenly between two ranks, and a resuming job starts from other weights."""
    torch.manual_seed(action == "save")
    return torch.nn.Sequential(torch.nn.Linear(16, 33), torch.nn.ReLU(), torch.nn.Linear(33, 5))


def train_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> float:
    loss = model(torch.randn(4, 16)).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def leave_values(state: dict[str, Any], directory: Path) -> None:
    leaves = {keystr(path): _local_copy(leaf) for path, leaf in tree_flatten_with_path(state)[0]}
    directory.mkdir(parents=True, exist_ok=True)
    torch.save(leaves, directory / f"rank{dist.get_rank()}.pt")


def _local_copy(value: Any) -> Any:
    value = value.to_local() if isinstance(value, DTensor) else value
    return value.detach().clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value)
