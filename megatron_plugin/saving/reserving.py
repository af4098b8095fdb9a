"""Staging memory that is got ready before training: pinning it is slow, and stalls the GPU."""

from typing import Any

from ..distributed.ranks import Ranks
from ..engine.node_ranks import count_ranks_on_node
from .checkpointer import Checkpointer

_SYNC_BYTES = 128 << 20  # what a sync save cycles through at most, with the default settings
_SPARE_BLOCKS = 2  # for the rest of the state, and as each file ends in a block that is not full


def _is_on_device(checkpointer: Checkpointer, model: Any) -> bool:
    is_host = checkpointer.resources.device.is_host
    return not all(is_host(weight) for chunk in model for weight in chunk.parameters())


def pin_for_sync_saves(checkpointer: Checkpointer, model: Any, nbytes: int = _SYNC_BYTES) -> None:
    """Pin the blocks that a sync save cycles through. It makes no collective."""
    if _is_on_device(checkpointer, model):
        checkpointer.reserve(min(nbytes, _SYNC_BYTES), pinned=True)


def reserve_for(checkpointer: Checkpointer, model: Any, nbytes: int, *, asynchronous: bool) -> None:
    """For saves of about `nbytes` on this rank. `model` is a list of modules. All ranks must call it."""
    count_ranks_on_node(Ranks(), doing="preparing to save")
    reserve_alone(checkpointer, model, nbytes, asynchronous=asynchronous)


def reserve_alone(checkpointer: Checkpointer, model: Any, nbytes: int, *, asynchronous: bool) -> None:
    nbytes += _SPARE_BLOCKS * checkpointer.resources.block_size
    if not asynchronous:
        pin_for_sync_saves(checkpointer, model, nbytes)
    elif checkpointer.config.keep_staging:
        checkpointer.reserve(nbytes, pinned=_is_on_device(checkpointer, model))
