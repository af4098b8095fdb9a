"""Every patch of Lightning, and every private name of it that we use. Only one trainer's objects change."""

import contextlib
import functools
import re
import string
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from ...errors import FastCkptError
from ...patching.arguments import by_position
from ...patching.fit import Need, check, names_in
from ...patching.patch import Hook, patch, require
from ...patching.rebind import Overlay, rebound
from . import shards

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
    """What a sharded save and `reading_shards_with` replace."""
    load, read = "_load_checkpoint", "_distributed_checkpoint_load"
    return [
        *shards.needs(type(strategy).save_checkpoint),
        Need(type(strategy), "load_checkpoint", mentions=(load,), rebinds=(load,)),
        Need(_MODEL_PARALLEL, load, mentions=(read,), rebinds=(read,)),
        Need("lightning.fabric.strategies.model_parallel", read, ("module_state", "path"), closed=True),
    ]


def time_saves(trainer: Any, timed: Hook) -> None:
    """`timed` takes the original and the path first."""

    def around_checkpoint(original: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return timed(functools.partial(original, trainer), *args, **kwargs)

    patch(trainer, "save_checkpoint", _by_position(1, timed))
    # Training also stands still while NeMo sets its markers and dumps its context.
    for callback in trainer.callbacks:
        if isinstance(callback, ModelCheckpoint) and callback.dirpath:
            patch(callback, "_save_checkpoint", _by_position(2, around_checkpoint))


def guard_loads(trainer: Any, load: Hook, restore: Hook, *, in_strategy: bool) -> None:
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


def before_first_step(trainer: Any, action: Callable[[], None]) -> None:
    """It comes after every `on_train_start`."""

    def start(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        action()
        return result

    patch(trainer.fit_loop, "on_run_start", start)


def write_files_with(strategy: Any, write: Hook, around_strategy: Hook) -> None:
    patch(strategy.checkpoint_io, "save_checkpoint", _by_position(2, write))
    patch(strategy, "save_checkpoint", around_strategy)


@contextlib.contextmanager
def reading_files_with(strategy: Any, torch_load: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile the strategy's `CheckpointIO` gets `torch_load`, unless this release loads in another way."""
    io = strategy.checkpoint_io
    load = type(io).load_checkpoint
    try:
        read = rebound(load.__globals__["pl_load"], torch=Overlay(torch, load=torch_load))
        ours = functools.partial(rebound(load, pl_load=read), io)
    except (FastCkptError, KeyError, AttributeError):
        ours = None
    if not ours or "load_checkpoint" in vars(io):
        yield
        return
    patch(io, "load_checkpoint", lambda original, /, *args, **kwargs: ours(*args, **kwargs))
    try:
        yield
    finally:
        del io.load_checkpoint


def only_model_checkpoint(trainer: Any) -> Any:
    """None if there are several, or if it is of a subclass, which may have rules of its own."""
    callbacks = trainer.checkpoint_callbacks
    return callbacks[0] if [type(callback) for callback in callbacks] == [ModelCheckpoint] else None


def pattern_of_names(trainer: Any) -> str:
    """A regular expression for the names that the only `ModelCheckpoint` gives, other than `last`."""
    callback = only_model_checkpoint(trainer)
    template = callback.filename or "{epoch}" + callback.CHECKPOINT_JOIN_CHAR + "{step}"
    pattern = ""
    for text, field, _, _ in string.Formatter().parse(template):
        label = re.escape(f"{field}{callback.CHECKPOINT_EQUALS_CHAR}")
        pattern += re.escape(text) + (f"({label})?[-+0-9.e]+" if field else "")
    return rf"{pattern}(-v[0-9]+)?{re.escape(callback.FILE_EXTENSION)}"


def watch_files(callback: Any, save: Hook, remove: Hook, exists: Hook) -> None:
    """For one `ModelCheckpoint`. Each hook gets the first two arguments by position."""
    names = ("_save_checkpoint", "_remove_checkpoint", "file_exists")
    check("this Lightning", names_in(callback, *names))
    for name, hook in zip(names, (save, remove, exists), strict=True):
        patch(callback, name, _by_position(2, hook), stacks=name == "_save_checkpoint")


def saves_shards(strategy: Any) -> bool:
    return require(strategy, "_save_distributed_checkpoint")


def write_shards_with(strategy: Any, save: Hook) -> None:
    patch(strategy, "save_checkpoint", _by_position(2, save))


def reading_shards_with(strategy: Any, read: Callable[[Any, Any], None]) -> Any:
    """The strategy's `load_checkpoint` with `read` in the place of `dcp.load`."""
    from lightning.pytorch.strategies import model_parallel

    load = rebound(model_parallel._load_checkpoint, _distributed_checkpoint_load=read)
    return functools.partial(rebound(type(strategy).load_checkpoint, _load_checkpoint=load), strategy)


def _by_position(count: int, hook: Hook) -> Hook:
    """Gives `hook` the first arguments by position, whatever this release calls them."""

    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        args = by_position(original, count, args, kwargs)
        return hook(original, *args, **kwargs)

    return call
