"""`FAST_CKPT=1`: every patch that the switch makes. It runs as Python starts, so it imports little."""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .. import switch_state
from .imports import after_import

_OFF = ("", "0", "off", "false", "no")
# These call DCP as a part of a save or a load that is already somebody's.
_INNER_CALLERS = (
    "torch.distributed.checkpoint",
    "megatron.core.dist_checkpointing",
    "megatron_plugin",
    "nemo_plugin",
)


def from_variable() -> None:
    """Called by the `.pth` file. A value that makes no sense is refused at the first save."""
    if os.environ.get("FAST_CKPT", "").strip().lower() not in _OFF:
        switch_state.by_variable = True
        _turn_on()


def install() -> None:
    """Do what `FAST_CKPT=1` does, in this process, unless that variable says off. Call it first thing.

    A script that parses Megatron-LM's arguments still needs `--fast-ckpt` or the variable.
    """
    from_variable()
    if not os.environ.get("FAST_CKPT", "").strip():
        _turn_on()
    if any(word.startswith(("--fast-ckpt", "--fast_ckpt")) for word in sys.argv[1:]):
        from .. import training

        training.install()


def _turn_on() -> None:
    switch_state.on = True
    _watch_imports()


@functools.cache
def _watch_imports() -> None:
    dcp, megatron = "torch.distributed.checkpoint", "megatron.core.dist_checkpointing.serialization"
    _route(megatron, "save", "megatron_calls.save")
    _route(megatron, "load", "megatron_calls.load")
    _route(f"{dcp}.state_dict_saver", "save", "dcp_calls.save")
    _route(f"{dcp}.state_dict_saver", "async_save", "dcp_calls.async_save")
    _route(f"{dcp}.state_dict_loader", "load", "dcp_calls.load")
    _route("lightning.pytorch.trainer.call", "_call_setup_hook", "adapters.with_callback")
    _route("megatron.bridge.training.checkpointing", "create_checkpoint_manager", "adapters.bridge_manager")
    after_import("megatron.training", lambda _: _ours("adapters.attach_flag")())
    after_import("nemo.utils.exp_manager", lambda _: _ours("adapters.watch_exp_manager")())
    after_import("nemo.lightning.resume", lambda _: _ours("adapters.watch_auto_resume")())
    if os.environ.get("FAST_CKPT_FOLLOW", "").strip():
        _route("wandb.sdk.wandb_init", "init", "follow.init_and_follow")


def _route(module_name: str, name: str, target: str) -> None:
    """Send calls of a function to `target(original, ...)`, which is imported at the first."""
    is_late = module_name in sys.modules

    def patch(module: ModuleType) -> None:
        original = getattr(module, name)

        @functools.wraps(original)
        def routed(*args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1).f_globals.get("__name__", "")
            if not switch_state.on or caller.startswith(_INNER_CALLERS):
                return original(*args, **kwargs)
            return _ours(target)(original, *args, **kwargs)

        routed.stock_function = original  # type: ignore[attr-defined]
        for holder in list(sys.modules.values()) if is_late else [module]:
            names = getattr(holder, "__dict__", {})
            if not str(names.get("__name__")).startswith("megatron_plugin"):
                names_of_it = [key for key, value in list(names.items()) if value is original]
                for key in names_of_it:
                    setattr(holder, key, routed)

    after_import(module_name, patch)


def _ours(target: str) -> Callable[..., Any]:
    from ..errors import FastCkptError

    module, _, name = target.partition(".")
    try:
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    except FastCkptError as error:  # this framework's version does not fit, which must not cost a checkpoint
        from ..notices import warn_once

        warn_once(f"{error}. Its own code saves and loads, untimed")
        return lambda original, *args, **kwargs: original(*args, **kwargs)
