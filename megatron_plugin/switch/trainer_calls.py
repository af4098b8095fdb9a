"""Stand-ins for the methods with which Hugging Face's Trainer, DeepSpeed and verl save and load."""

import functools
from typing import Any

from ..distributed.ranks import Ranks
from ..patching import switch_state
from ..trainers.deepspeed.hooks import adapters as engines
from ..trainers.hugging_face.hooks import adapters as trainers
from ..trainers.hugging_face.latest import note_answer
from ..trainers.shared import Adapters
from ..trainers.verl import driver
from ..trainers.verl.hooks import drivers, workers
from . import saves


def _to_adapter(
    adapters: Adapters, method: str, original: Any, owner: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """A bad setting stops only a process that saves."""
    switch_state.used = True
    clock = saves.clock() if method.startswith("save") else saves.clock_for_a_load()
    if clock and (adapter := adapters.of(owner, clock)):
        return getattr(adapter, method)(original, owner, *args, **kwargs)
    return original(owner, *args, **kwargs)


get_last_checkpoint = note_answer
trainer_train = functools.partial(_to_adapter, trainers, "train")
trainer_save = functools.partial(_to_adapter, trainers, "save_checkpoint")
deepspeed_save = functools.partial(_to_adapter, engines, "save")
verl_worker_save = functools.partial(_to_adapter, workers, "save")
verl_worker_load = functools.partial(_to_adapter, workers, "load")
verl_driver_save = functools.partial(_to_adapter, drivers, "save")
verl_driver_fit = functools.partial(_to_adapter, drivers, "fit")
verl_driver_load = functools.partial(_to_adapter, drivers, "load")


def deepspeed_start(original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    if (clock := saves.clock_for_a_load()) and (adapter := engines.of(engine, clock)):
        adapter.prepare(engine)


def deepspeed_load(original: Any, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    for adapter in engines.all():  # Another engine may be saving what this one is asked for.
        adapter.run.wait()
    return _to_adapter(engines, "load", original, engine, *args, **kwargs)


def verl_find_latest(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    clock = saves.clock_for_a_load()
    return driver.find_latest(original, clock, *args, **kwargs) if clock else original(*args, **kwargs)


def verl_handler_load(original: Any, handler: Any) -> Any:
    """For verl's supervised trainers, in which every rank or one Ray driver has a handler."""
    mode, named = getattr(handler, "resume_mode", None), getattr(handler, "resume_from_path", None)
    if mode not in ("auto", "resume_path") or not (clock := saves.clock_for_a_load()):
        return original(handler)
    return driver.resume(lambda: original(handler), clock, handler.default_local_dir, named, Ranks())
