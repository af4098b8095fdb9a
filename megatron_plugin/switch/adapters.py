"""Attaches the flag, the callback or the manager where a process uses their framework."""

import sys
from typing import Any

from ..errors import FastCkptError
from ..notices import warn_once
from . import saves


def attach_flag() -> None:
    if "megatron_plugin.training.hooks" in sys.modules:  # which is what has imported Megatron
        return
    try:
        from ..training.hooks import hooks

        hooks.install(None)
    except FastCkptError as error:
        warn_once(f"{error}. Only Megatron Core's saves and loads go through the plugin")


def watch_exp_manager() -> None:
    from nemo_plugin import nemo_hooks

    nemo_hooks.watch_exp_manager()


def watch_auto_resume() -> None:
    from nemo_plugin import nemo_hooks

    nemo_hooks.watch_auto_resume()


def with_callback(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for Lightning's call of `setup`."""
    will_save = trainer.state.fn == "fit" and trainer.checkpoint_callbacks
    if "nemo" in sys.modules and (will_save or saves.clock_for_a_load()):
        from nemo_plugin import FastCheckpointCallback

        if not any(isinstance(callback, FastCheckpointCallback) for callback in trainer.callbacks):
            saves.clock()
            trainer.callbacks.insert(0, FastCheckpointCallback())
    return original(trainer, *args, **kwargs)


def bridge_manager(original: Any, checkpoint_config: Any) -> Any:
    if checkpoint_config.custom_manager_class or not (checkpoint_config.save or saves.clock_for_a_load()):
        if checkpoint_config.custom_manager_class:
            import nemo_plugin.bridge  # noqa: F401  (lets Bridge build ours, if that is the one named)
        return original(checkpoint_config)
    from nemo_plugin.bridge import FastCheckpointManager

    saves.clock()
    return FastCheckpointManager(checkpoint_config)
