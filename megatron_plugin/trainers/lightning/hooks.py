"""Every patch of Lightning, and every private name of it that we use. Only one trainer's objects change."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from ...patching.arguments import by_position
from ...patching.fit import Need, names_in
from ...patching.patch import patch, require
from ...patching.rebind import Overlay, rebound

# Takes the original, and then the original's arguments.
Replacement = Callable[..., Any]

_MODEL_PARALLEL = "lightning.pytorch.strategies.model_parallel"


def needs(trainer: Any) -> list[Need]:
    """What every trainer must have. Our wrappers pass on all arguments, so signatures may differ."""
    return [
        *names_in(trainer, "save_checkpoint", "strategy.save_checkpoint", "strategy.load_checkpoint"),
        *names_in(trainer, "_checkpoint_connector._restore_modules_and_callbacks"),
        *names_in(trainer, "_checkpoint_connector.resume_start"),
        Need(ModelCheckpoint, "_save_checkpoint"),
    ]


def needs_for_shards(strategy: Any) -> list[Need]:
    """What `write_shards_with` and `reading_shards_with` replace."""
    save, load, read = "_distributed_checkpoint_save", "_load_checkpoint", "_distributed_checkpoint_load"
    return [
        Need(type(strategy), "save_checkpoint", mentions=(save,), rebinds=(save, "torch")),
        Need(type(strategy), "load_checkpoint", mentions=(load,), rebinds=(load,)),
        Need(_MODEL_PARALLEL, load, mentions=(read,), rebinds=(read,)),
        Need(_MODEL_PARALLEL, save, leading=("converted_state", "path"), closed=True),
        Need("lightning.fabric.strategies.model_parallel", read, ("module_state", "path"), closed=True),
    ]


def time_saves(trainer: Any, timed: Replacement) -> None:
    """`timed` takes the original and the path first."""

    def around_checkpoint(original: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return timed(functools.partial(original, trainer), *args, **kwargs)

    patch(trainer, "save_checkpoint", _by_position(1, timed))
    # Training also stands still while NeMo sets its markers and dumps its context.
    for callback in trainer.callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.dirpath:
            patch(callback, "_save_checkpoint", _by_position(2, around_checkpoint))


def guard_loads(trainer: Any, load: Replacement, restore: Replacement, *, in_strategy: bool) -> None:
    """`load` is collective, which a strategy's own load is only if it is sharded.

    `restore` sees only the path. The other arguments go along with every path that it tries.
    """

    def restore_with_options(original: Any, path: Any = None, /, *args: Any, **kwargs: Any) -> Any:
        return restore(lambda chosen: original(chosen, *args, **kwargs), path)

    connector = trainer._checkpoint_connector
    patch(connector, "_restore_modules_and_callbacks", _by_position(1, restore_with_options))
    if in_strategy:
        patch(trainer.strategy, "load_checkpoint", _by_position(1, load))
    else:
        patch(connector, "resume_start", _by_position(1, load))


def write_files_with(strategy: Any, write: Replacement, around_strategy: Replacement) -> None:
    patch(strategy.checkpoint_io, "save_checkpoint", _by_position(2, write))
    patch(strategy, "save_checkpoint", around_strategy)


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

    patch(strategy, "save_checkpoint", _by_position(2, save_checkpoint))


def reading_shards_with(strategy: Any, read: Callable[[Any, Any], None]) -> Any:
    """The strategy's `load_checkpoint` with `read` in the place of `dcp.load`."""
    from lightning.pytorch.strategies import model_parallel

    load = rebound(model_parallel._load_checkpoint, _distributed_checkpoint_load=read)
    return functools.partial(rebound(type(strategy).load_checkpoint, _load_checkpoint=load), strategy)


def _by_position(count: int, replacement: Replacement) -> Replacement:
    """Gives `replacement` the first arguments by position, whatever this release calls them."""

    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        args = by_position(original, count, args, kwargs)
        return replacement(original, *args, **kwargs)

    return call
