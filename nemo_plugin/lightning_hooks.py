"""Every patch of Lightning, and every private name of it that we use. Only one trainer's objects change."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from megatron_plugin.rebind import Overlay, rebound

from .intercept import intercept, require

# Takes the original, and then the original's arguments.
Replacement = Callable[..., Any]


def time_saves(trainer: Any, timed: Replacement) -> None:
    """`timed` takes the original and the path first."""

    def save_checkpoint(original: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        return timed(original, filepath, *args, **kwargs)

    def around_checkpoint(original: Any, trainer: Any, filepath: str) -> Any:
        return timed(functools.partial(original, trainer), filepath)

    intercept(trainer, "save_checkpoint", save_checkpoint)
    # Training also stands still while NeMo sets its markers and dumps its context.
    for callback in trainer.callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.dirpath:
            intercept(callback, "_save_checkpoint", around_checkpoint)


def guard_loads(trainer: Any, load: Replacement, restore: Replacement, *, in_strategy: bool) -> None:
    """`load` is collective, which a strategy's own load is only if it is sharded."""
    connector = require(trainer, "_checkpoint_connector")
    intercept(connector, "_restore_modules_and_callbacks", restore)
    if in_strategy:
        intercept(trainer.strategy, "load_checkpoint", load)
    else:
        intercept(connector, "resume_start", load)


def write_files_with(strategy: Any, write: Replacement, around_strategy: Replacement) -> None:
    intercept(strategy.checkpoint_io, "save_checkpoint", write)
    intercept(strategy, "save_checkpoint", around_strategy)


def saves_shards(strategy: Any) -> bool:
    return require(strategy, "_save_distributed_checkpoint")


def write_shards_with(
    strategy: Any, write: Callable[[Any, Any, Any], None], serves: Callable[[Any], bool]
) -> None:
    """`write` gets the sharded state, the rest of the checkpoint, and the directory."""

    def save_checkpoint(original: Any, checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        if not serves(filepath):
            return original(checkpoint, filepath, *args, **kwargs)
        # Lightning has taken the shards out of `checkpoint` by then, and would `torch.save` the rest.
        save = rebound(
            type(strategy).save_checkpoint,
            _distributed_checkpoint_save=lambda shards, path: write(shards, checkpoint, path),
            torch=Overlay(torch, save=lambda *args: None),
        )
        return save(strategy, checkpoint, filepath, *args, **kwargs)

    intercept(strategy, "save_checkpoint", save_checkpoint)


def reading_shards_with(strategy: Any, read: Callable[[Any, Any], None]) -> Any:
    """The strategy's `load_checkpoint` with `read` in the place of `dcp.load`."""
    from lightning.pytorch.strategies import model_parallel

    load = rebound(require(model_parallel, "_load_checkpoint"), _distributed_checkpoint_load=read)
    return functools.partial(rebound(type(strategy).load_checkpoint, _load_checkpoint=load), strategy)
