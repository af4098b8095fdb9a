"""Commits a sharded checkpoint together with its `meta.pt`, which holds the step and the other counters.

Lightning writes that file after the shards, and in place. A kill in between would leave a `last.ckpt` with
one step's weights and another's counters. This module imports no Lightning, so it serves all its packages.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ...dcp.contents import DcpContents
from ...dcp.files import DcpFiles
from ...format import tensors
from ...format.names import LIGHTNING_STATE
from ...patching.fit import Need
from ...patching.rebind import Overlay, rebound
from ...run.step import Step
from ...saving.files import SaveSite
from ...saving.repeats import DuplicateSaves

_SAVE_SHARDS = "_distributed_checkpoint_save"


class ShardedCheckpoint:
    """What Lightning would have written. Only the first rank has the `rest`."""

    def __init__(self, shards: dict[str, Any], path: Any) -> None:
        self.shards, self.path = shards, path
        self.rest: dict[str, Any] | None = None

    def save_in(
        self, step: Step, repeats: DuplicateSaves | None = None, *, asynchronous: bool = False
    ) -> None:
        take = functools.partial(_WithLightningState, self, is_first=step.timed.ranks.is_first)
        if asynchronous:
            step.save_contents(take, asynchronous=True)
        else:
            step.start(take, asynchronous=False, repeats=repeats)


class _WithLightningState(DcpContents):
    def __init__(self, checkpoint: ShardedCheckpoint, *, is_first: bool) -> None:
        super().__init__(checkpoint.shards, None, is_first=is_first)
        self._rest = tensors.serialize(checkpoint.rest) if is_first else None

    def files(self, site: SaveSite) -> DcpFiles:
        return DcpFiles(site, {LIGHTNING_STATE: self._rest})


def needs(save: Any) -> list[Need]:
    """What `collect` replaces in this function of Lightning's."""
    replaced = (_SAVE_SHARDS, "torch")
    return [
        Need(None, save.__name__, mentions=(*replaced, "save"), rebinds=replaced, found=save),
        Need(save.__module__, _SAVE_SHARDS, leading=("converted_state", "path"), closed=True),
    ]


def collect(save: Callable[..., None], /, *args: Any, **kwargs: Any) -> ShardedCheckpoint | None:
    """Run Lightning's `save` without its two writes. Returns None if it has saved a single file instead."""
    collected: list[ShardedCheckpoint] = []

    def save_shards(converted_state: dict[str, Any], path: Any) -> None:
        collected.append(ShardedCheckpoint(converted_state, path))

    def save_file(value: Any, *args: Any, **kwargs: Any) -> None:
        if collected:
            collected[0].rest = value
        else:
            torch.save(value, *args, **kwargs)

    copy = rebound(save, _distributed_checkpoint_save=save_shards, torch=Overlay(torch, save=save_file))
    copy(*args, **kwargs)
    return collected.pop() if collected else None
