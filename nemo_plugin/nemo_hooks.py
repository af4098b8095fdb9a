"""Every patch of NeMo, and every private name of it that we use. Imports only what the trainer shows."""

import builtins
import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from megatron_plugin.patching.arguments import by_name
from megatron_plugin.patching.fit import Need, check, inherits, names_in
from megatron_plugin.patching.patch import patch
from megatron_plugin.patching.rebind import Overlay, rebound

_MEGATRON_STRATEGY = "nemo.lightning.pytorch.strategies.megatron_strategy", "MegatronStrategy"
_NEMO_2_CHECKPOINTER = "nemo.lightning.pytorch.callbacks.model_checkpoint", "ModelCheckpoint"
_EXP_MANAGER_CHECKPOINTER = "nemo.utils.callbacks.nemo_model_checkpoint", "NeMoModelCheckpoint"
_ADAPTER_IO = "nemo.lightning.pytorch.callbacks.peft", "WrappedAdapterIO"
_LOOKED = "_fast_ckpt_resume_if_exists"
_NAMED = "_fast_ckpt_resume_from_checkpoint"


def _is(instance: object, module: str, name: str) -> bool:
    """Nothing is an instance of a class that was never imported."""
    return isinstance(instance, getattr(sys.modules.get(module), name, ()))


def needs(trainer: Any, model: Any) -> list[Need]:
    """Everything that this module replaces or reads for this trainer, for saving and for loading."""
    listed = _needs_of_exp_manager()
    if _exports(model):
        listed.append(Need(model, "_save_restore_connector.save_to"))
    if _is(trainer.checkpoint_callback, *_NEMO_2_CHECKPOINTER):
        listed.append(Need("nemo.utils.app_state", "AppState.restore"))
    if is_megatron_strategy(trainer.strategy):
        io, imported = "nemo.lightning.io.pl", ("megatron.core", "dist_checkpointing")
        listed += [
            *names_in(trainer.strategy, "save_ckpt_format", "async_save"),
            *_needs_of_auto_resume(),
            Need(trainer, "fit_loop.epoch_loop.batch_progress.increment_completed"),
            Need(io, "MegatronCheckpointIO.__init__", mentions=("save_ckpt_format",)),
            Need(io, "MegatronCheckpointIO.save_checkpoint", mentions=imported, rebinds=()),
            Need(io, "MegatronCheckpointIO.load_checkpoint", mentions=imported, rebinds=()),
            Need(
                "nemo.utils.callbacks.dist_ckpt_io",
                "AsyncFinalizableCheckpointIO.__init__",
                mentions=("async_calls_queue",),
            ),
        ]
    return listed


def _needs_of_exp_manager() -> list[Need]:
    module = sys.modules.get("nemo.utils.exp_manager")
    return [Need(module, "check_resume", ("trainer",), ("resume_from_checkpoint",))] if module else []


def _needs_of_auto_resume() -> list[Need]:
    module = "nemo.lightning.resume"
    return [
        Need(module, "AutoResume.setup", leading=("self", "trainer")),
        Need(module, "AutoResume", parameters=("resume_from_path", "resume_if_exists")),
        Need(module, "AutoResume.get_trainer_ckpt_path"),
    ]


def is_megatron_strategy(strategy: object) -> bool:
    return _is(strategy, *_MEGATRON_STRATEGY)


def drops_suffix(strategy: object) -> bool:
    """NeMo 2's strategies save `NAME.ckpt` as the directory `NAME`."""
    return any(base.__module__.startswith("nemo.lightning.") for base in type(strategy).__mro__)


@contextlib.contextmanager
def batch_completed(trainer: Any) -> Iterator[None]:
    """Count the batch that has just been trained, which Lightning does only after `on_train_batch_end`.

    A job that resumed with the count one short would validate, and so save, a step late from then on.
    """
    progress = trainer.fit_loop.epoch_loop.batch_progress
    before = progress.state_dict()
    progress.increment_completed()
    try:
        yield
    finally:
        progress.load_state_dict(before)


def hide_from_context(trainer: Any, kind: type) -> None:
    """NeMo 2 dumps the trainer's arguments into each checkpoint, which must load without this package."""
    recorded = getattr(trainer, "__io__", None)
    callbacks = getattr(recorded, "callbacks", None)
    if recorded is None or callbacks is None:
        return

    def is_ours(callback: object) -> bool:
        source = getattr(callback, "__fn_or_cls__", type(callback))  # an object, or a Fiddle config of one
        return isinstance(source, type) and issubclass(source, kind)

    listed = callbacks if isinstance(callbacks, list | tuple) else [callbacks]
    if any(map(is_ours, listed)):
        recorded.callbacks = [callback for callback in listed if not is_ours(callback)]


def time_exports(model: Any, timed: Callable[..., Any]) -> None:
    if _exports(model):
        patch(model._save_restore_connector, "save_to", timed)


def _exports(model: Any) -> bool:
    return hasattr(model, "save_to") and hasattr(model, "_save_restore_connector")


def watch_exp_manager() -> None:
    """`exp_manager` keeps no record of whether the user named the checkpoint, so note it on the trainer."""

    def check_resume(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        given = by_name(original, (trainer, *args), kwargs)
        setattr(trainer, _NAMED, given.get("resume_from_checkpoint"))
        return original(trainer, *args, **kwargs)

    if module := sys.modules.get("nemo.utils.exp_manager"):
        check("this NeMo", _needs_of_exp_manager())
        patch(module, "check_resume", check_resume)


def watch_auto_resume() -> None:
    """Where it finds nothing, `AutoResume` leaves no sign of having looked, so note it on the trainer."""

    def setup(original: Any, resume: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        setattr(trainer, _LOOKED, resume.resume_if_exists)
        return original(resume, trainer, *args, **kwargs)

    if kind := getattr(sys.modules.get("nemo.lightning.resume"), "AutoResume", None):
        check("this NeMo", _needs_of_auto_resume())
        patch(kind, "setup", setup)


def wants_to_resume(trainer: Any) -> bool:
    return getattr(trainer, _LOOKED, False)


def owner_of_found_checkpoint(trainer: Any, location: str) -> Any:
    """The run's checkpoint callback, if `location` is the `-last` of it that `resume_if_exists` found."""
    owner = trainer.checkpoint_callback
    if _is(owner, *_NEMO_2_CHECKPOINTER):
        from nemo.utils.app_state import AppState

        searched = AppState().restore  # AutoResume sets it unless it has a `resume_from_path`
    else:
        named = getattr(trainer, _NAMED, None)
        searched = _is(owner, *_EXP_MANAGER_CHECKPOINTER) and not (named and _same(named, location))
    is_last = location.removesuffix(".ckpt").endswith("last")
    return owner if searched and is_last and _same(owner.dirpath, os.path.dirname(location)) else None


def keep_as_last(owner: Any, location: str, strategy: Any) -> None:
    """Let NeMo retire the damaged `-last` once the next is saved, as it does any.

    Left for good, it would stop the next resume ("Multiple checkpoints"). Moved now, a restart would find
    no `-last` and might train from scratch.
    """
    owner.last_model_path = f"{location}.ckpt" if drops_suffix(strategy) else location


def resume_path(location: str) -> Any:
    """What AutoResume makes of a checkpoint: its `weights/`, or an adapter with its base model."""
    from nemo.lightning import AutoResume

    return AutoResume(resume_from_path=location).get_trainer_ckpt_path()


def uses_peft(trainer: Any) -> bool:
    return any(_is(callback, _ADAPTER_IO[0], "PEFT") for callback in trainer.callbacks)


def is_adapter(path: object) -> bool:
    return getattr(path, "base_model_path", None) is not None


def use_in_megatron_io(strategy: Any, *, save: Any, load: Any, queue: Any) -> str | None:
    """Put these in the place of `dist_checkpointing`'s functions and of the async queue.

    Changes nothing, and returns its name, if some part of the strategy's IO is unknown.
    """
    from nemo.lightning.io.pl import MegatronCheckpointIO
    from nemo.utils.callbacks.dist_ckpt_io import AsyncFinalizableCheckpointIO

    io = outer = strategy.checkpoint_io
    is_async = inherits(outer, AsyncFinalizableCheckpointIO, "save_checkpoint")
    if is_async:
        io = io.checkpoint_io
    if _is(io, *_ADAPTER_IO):
        io = io.checkpoint_io
    if not inherits(io, MegatronCheckpointIO, "save_checkpoint", "load_checkpoint"):
        return f"{type(strategy).__name__} with {type(io).__name__}"
    if formats := {strategy.save_ckpt_format, io.save_ckpt_format} - {"torch_dist"}:
        return f"the format {formats.pop()}"

    def importer(name: str, *args: Any, **kwargs: Any) -> Any:
        module = builtins.__import__(name, *args, **kwargs)
        if name != "megatron.core":
            return module
        return Overlay(module, dist_checkpointing=Overlay(module.dist_checkpointing, save=save, load=load))

    for name in ("save_checkpoint", "load_checkpoint"):
        method = rebound(getattr(MegatronCheckpointIO, name), importer=importer)
        patch(io, name, functools.partial(_instead, functools.partial(method, io)))
    if is_async and (stock := outer.async_calls_queue) is not queue:
        stock.maybe_finalize_async_calls(blocking=True)
        outer.async_calls_queue = queue
    return None


def _instead(method: Any, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return method(*args, **kwargs)


def _same(one: Any, other: Any) -> bool:
    return os.path.realpath(one) == os.path.realpath(other)
