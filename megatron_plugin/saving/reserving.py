"""Staging memory that is got ready before training: pinning it is slow, and stalls the GPU."""

from typing import Any

from ..distributed.ranks import Ranks
from ..engine.node_ranks import count_ranks_on_node
from ..engine.resources import IoResources
from .checkpointer import Checkpointer

_SYNC_BYTES = 128 << 20  # what a sync save cycles through at most, with the default settings
_SPARE_BLOCKS = 2  # for the rest of the state, and as each file ends in a block that is not full


def _is_on_device(resources: IoResources, model: Any) -> bool:
    return not all(resources.device.is_host(weight) for chunk in model for weight in chunk.parameters())


def pin_for_sync_saves(resources: IoResources, model: Any) -> None:
    """For writers without a `Checkpointer`."""
    if resources.config.backend != "stock" and _is_on_device(resources, model):
        resources.reserve(_SYNC_BYTES, pinned=True)


def reserve_for(checkpointer: Checkpointer, model: Any, nbytes: int, *, asynchronous: bool) -> None:
    """For saves of about `nbytes` on this rank. `model` is a list of modules. All ranks must call it."""
    count_ranks_on_node(Ranks(), doing="preparing to save")
    resources = checkpointer.resources
    pinned = _is_on_device(resources, model)
    spare = _SPARE_BLOCKS * resources.block_size
    if asynchronous and checkpointer.config.keep_staging:
        checkpointer.reserve(nbytes + spare, pinned=pinned)
    elif pinned and not asynchronous:
        checkpointer.reserve(min(nbytes + spare, _SYNC_BYTES), pinned=True)
