"""Staging memory that is got ready before training: pinning it is slow, and stalls the GPU."""

from typing import Any

from .checkpointer import Checkpointer

_SYNC_BYTES = 128 << 20  # what a sync save cycles through at most, with the default settings
_SPARE_BLOCKS = 2  # for the rest of the state, and as each file ends in a block that is not full


def reserve_for(checkpointer: Checkpointer, model: Any, nbytes: int, *, asynchronous: bool) -> None:
    """For saves of about `nbytes` on this rank. `model` is a list of modules."""
    resources = checkpointer.resources
    pinned = not all(resources.device.is_host(weight) for chunk in model for weight in chunk.parameters())
    spare = _SPARE_BLOCKS * resources.block_size
    if asynchronous and checkpointer.config.keep_staging:
        checkpointer.reserve(nbytes + spare, pinned=pinned)
    elif pinned and not asynchronous:
        checkpointer.reserve(min(nbytes + spare, _SYNC_BYTES), pinned=True)
