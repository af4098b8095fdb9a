"""Undoes a failed load before a fallback to a checkpoint that holds only the model."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor


class InitialState:
    """What the parts of a job's state held before any load. DCP loads into their tensors in place."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._copies: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        stateful = [part for part in parts.values() if isinstance(part, Stateful)]
        self._states = [(part, _map_tensors(self._remember, part.state_dict())) for part in stateful]

    def restore(self) -> None:
        for tensor, copy in self._copies:
            if copy is None:
                tensor.zero_()
            else:
                tensor.copy_(copy)
        for part, state in self._states:
            part.load_state_dict(state)

    def _remember(self, tensor: torch.Tensor) -> torch.Tensor:
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        # An optimizer's moments start as zeros, and so need no memory here.
        self._copies.append((local, local.to("cpu", copy=True) if local.any() else None))
        return tensor


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """The result has containers of its own, because DCP also replaces the items of those that it is given."""
    if type(value) is dict:
        return {key: _map_tensors(function, item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value
