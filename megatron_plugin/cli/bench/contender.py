"""What the benchmark times: one way to write or read a state."""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

State = dict[str, torch.Tensor]
Figures = dict[str, float]


@dataclass
class Contender:
    """`ready(directory)` does what is not timed, and returns the action that is.

    An action may return figures of its own. If it returns a function instead, it is an async save: the
    call is the stall, and the function returns when the save is durable.
    """

    group: str
    name: str
    ready: Callable[[str], Callable[[], Any]]
    # Reads back what the action wrote, or returns what it loaded.
    result: Callable[[str], State] | None = None
    close: Callable[[], object] | None = None


class Absent(NamedTuple):
    """Takes the place of a contender that can't run here."""

    group: str
    name: str
    reason: str


# What makes each kind of contender.
Lineup = dict[str, Callable[[], Iterable[Contender | Absent]]]


def turn_directory(scratch: str) -> str:
    """What `ready` gets, emptied before each contender."""
    return os.path.join(scratch, "checkpoint")


def input_directory(scratch: str) -> str:
    """For what the contenders of one part read, emptied after that part."""
    return os.path.join(scratch, "input")


def rank_file(directory: str, suffix: str) -> str:
    return os.path.join(directory, f"rank{torch.distributed.get_rank()}{suffix}")


def blank(state: State) -> State:
    return {key: torch.zeros_like(tensor) for key, tensor in state.items()}


def state_bytes(state: State) -> int:
    return sum(tensor.nbytes for tensor in state.values())
