"""`FAST_CKPT=1`: every patch that the switch makes. It runs as Python starts, so it imports little."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..patching import switch_state
from ..patching.imports import after_import
from ..patching.patch import caller, patch

_OFF = ("", "0", "off", "false", "no")
# These call DCP as a part of a save or a load that is already somebody's.
_INNER_CALLERS = (
    "torch.distributed.checkpoint",
    "megatron.core.dist_checkpointing",
    "megatron_plugin",
    "nemo_plugin",
)
_DCP_SAVE = frozenset(
    {
        "state_dict",
        "checkpoint_id",
        "storage_writer",
        "planner",
        "process_group",
        "no_dist",
        "use_collectives",
    }
)
_DCP_ASYNC_SAVE = _DCP_SAVE | {"async_checkpointer_type", "async_stager"}
_LIGHTNINGS_SHARDED_SAVES = (
    ("lightning.pytorch", "ModelParallelStrategy.save_checkpoint"),
    ("pytorch_lightning", "ModelParallelStrategy.save_checkpoint"),
    ("lightning.fabric", "_save_checkpoint"),
    ("lightning_fabric", "_save_checkpoint"),
)
# Each module's function or method, and its stand-in in `trainer_calls`.
_TRAINERS = {
    "transformers.trainer_utils": {"get_last_checkpoint": "get_last_checkpoint"},
    "transformers.trainer": {"Trainer.train": "trainer_train", "Trainer._save_checkpoint": "trainer_save"},
    "deepspeed.runtime.engine": {
        "DeepSpeedEngine._configure_checkpointing": "deepspeed_start",
        "DeepSpeedEngine.save_checkpoint": "deepspeed_save",
        "DeepSpeedEngine.load_checkpoint": "deepspeed_load",
    },
    "verl.utils.checkpoint.checkpoint_manager": {"find_latest_ckpt_path": "verl_find_latest"},
    "verl.utils.checkpoint.checkpoint_handler": {"CheckpointHandler.load_checkpoint": "verl_handler_load"},
    **{
        f"verl.utils.checkpoint.{engine.lower()}_checkpoint_manager": {
            f"{engine}CheckpointManager.save_checkpoint": "verl_worker_save",
            f"{engine}CheckpointManager.load_checkpoint": "verl_worker_load",
        }
        for engine in ("FSDP", "Megatron")
    },
    **{
        f"verl.trainer.ppo.{module}": {
            f"{trainer}._save_checkpoint": "verl_driver_save",
            f"{trainer}._load_checkpoint": "verl_driver_load",
            f"{trainer}.fit": "verl_driver_fit",
        }
        for module, trainer in (("ray_trainer", "RayPPOTrainer"), ("v1.trainer_base", "PPOTrainer"))
    },
}
# These save by themselves wherever our callback has not been added.
_UNREACHED = (
    ("lightning.pytorch.trainer.trainer", "Trainer.save_checkpoint"),
    ("pytorch_lightning.trainer.trainer", "Trainer.save_checkpoint"),
)
# What is lost without the stand-ins of a module, other than an adapter's.
_CONSEQUENCES = {
    "megatron_calls": "Megatron Core's own code takes over, and is not faster, verified or timed",
    "dcp_calls": "DCP's own code takes over, and is not faster, verified or timed",
    "safetensors_calls": "The safetensors library writes its files by itself",
    "unreached": "The switch can't tell whether it reaches this trainer's saves",
    "follow": "FAST_CKPT_FOLLOW does nothing",
}
# For each watched module, the target of each route and the function that it replaced, once that is patched.
_routes: dict[str, dict[str, tuple[str, Any]]] = {}


def from_variable() -> None:
    """Called by the `.pth` file. A value that makes no sense is refused at the first save."""
    if os.environ.get("FAST_CKPT", "").strip().lower() not in _OFF:
        switch_state.by_variable = True
        _turn_on()


def install() -> None:
    """Do what `FAST_CKPT=1` does, in this process, unless that variable says off.

    Call it at the top of your script. It takes no arguments, so settings come from the environment. A
    script that parses Megatron-LM's arguments still needs `--fast-ckpt` or the variable.

    Example:
        import megatron_plugin

        megatron_plugin.install()
    """
    from_variable()
    if not os.environ.get("FAST_CKPT", "").strip():
        _turn_on()
    if _has_flags():
        from .. import training

        training.install()


def routed_modules() -> list[str]:
    """Return the modules in which the switch, once it is on, replaces a function."""
    return list(_routes)


def reaches(module_name: str) -> bool:
    """Make the checks of each function's first call in this imported module, with their warnings."""
    results = [_serves(target, original) for target, original in _routes.get(module_name, {}).values()]
    return all(results)


def _serves(target: str, original: Any) -> bool:
    if not (original and _stand_in(target, original)):
        return False
    if target == "lightning_calls.save_shards":
        from .lightning_calls import fits

        return fits(original)
    return True


def _turn_on() -> None:
    switch_state.on = True
    _watch_imports()


@functools.cache
def _watch_imports() -> None:
    dcp, megatron = "torch.distributed.checkpoint", "megatron.core.dist_checkpointing.serialization"
    _route(megatron, "save", "megatron_calls.save")
    _route(megatron, "load", "megatron_calls.load")
    _route(f"{dcp}.state_dict_saver", "save", "dcp_calls.save", known=_DCP_SAVE)
    _route(f"{dcp}.state_dict_saver", "async_save", "dcp_calls.async_save", known=_DCP_ASYNC_SAVE)
    _route(f"{dcp}.state_dict_loader", "load", "dcp_calls.load")
    _route("lightning.pytorch.trainer.call", "_call_setup_hook", "lightning_calls.with_callback")
    connector = "lightning.pytorch.trainer.connectors.checkpoint_connector"
    _route(connector, "_CheckpointConnector._select_ckpt_path", "lightning_calls.note_request")
    for module, function in _LIGHTNINGS_SHARDED_SAVES:
        _route(f"{module}.strategies.model_parallel", function, "lightning_calls.save_shards")
    _route("megatron.bridge.training.checkpointing", "create_checkpoint_manager", "adapters.bridge_manager")
    for method in ("save", "load"):
        titan, target = "torchtitan.components", f"torchtitan_calls.{method}"
        _route(f"{titan}.checkpointer.base", f"BaseCheckpointManager.{method}", target)
        _route(f"{titan}.checkpoint", f"CheckpointManager.{method}", target)  # older releases get a warning
    after_import("megatron.training", _attach_flag)
    after_import("nemo.utils.exp_manager", lambda _: _watch_nemo("watch_exp_manager"))
    after_import("nemo.lightning.resume", lambda _: _watch_nemo("watch_auto_resume"))
    for module, stand_ins in _TRAINERS.items():
        for name, stand_in in stand_ins.items():
            _route(module, name, f"trainer_calls.{stand_in}")
    _route("safetensors.torch", "save_file", "safetensors_calls.save_file")
    _route(
        f"{dcp}.hf_storage", "HuggingFaceStorageWriter.write_data", "safetensors_calls.write_data", inner=True
    )
    _route(
        "megatron.bridge.models.conversion.auto_bridge",
        "AutoBridge.save_hf_weights",
        "safetensors_calls.save_hf_weights",
    )
    for module, method in _UNREACHED:
        _route(module, method, "unreached.say_so")
    if os.environ.get("FAST_CKPT_FOLLOW", "").strip():
        _route("wandb.sdk.wandb_init", "init", "follow.init_and_follow")


def _has_flags() -> bool:
    return any(word.startswith(("--fast-ckpt", "--fast_ckpt")) for word in sys.argv[1:])


def _attach_flag(module: ModuleType) -> None:
    """Raises only for a command line that asks for the plugin."""
    if "megatron_plugin.training.hooks" in sys.modules:  # which is what has imported Megatron
        return
    try:
        from ..training.hooks import hooks

        hooks.install(None)
    except Exception as error:
        if _has_flags():
            raise
        _leave(error, "adapters")


def _watch_nemo(watcher: str) -> None:
    # The callback does the same again, and reports what does not fit.
    with contextlib.suppress(Exception):
        getattr(importlib.import_module("nemo_plugin.nemo_hooks"), watcher)()


def _route(
    module_name: str, name: str, target: str, *, known: frozenset[str] | None = None, inner: bool = False
) -> None:
    """Send calls of a function or a method to `target(original, ...)`, which is imported at the first.

    `known` lists the keywords that `target` honours, unless it passes all others on. An `inner` function is
    one that DCP itself calls.
    """
    is_late = module_name in sys.modules
    _routes.setdefault(module_name, {})[name] = (target, None)

    def hook(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_somebodys = not inner and caller().f_globals.get("__name__", "").startswith(_INNER_CALLERS)
        if not switch_state.on or is_somebodys:
            return original(*args, **kwargs)
        if known and (unknown := kwargs.keys() - known):
            _leave(f"fast-ckpt does not know the argument {min(unknown)} of {name}", target)
            return original(*args, **kwargs)
        stand_in = _stand_in(target, original)
        return stand_in(original, *args, **kwargs) if stand_in else original(*args, **kwargs)

    def patch_if_it_fits(module: ModuleType) -> None:
        *classes, function = name.split(".")
        try:
            original = patch(functools.reduce(getattr, classes, module), function, hook, everywhere=is_late)
            _routes[module_name][name] = (target, original)
        except Exception as error:
            _leave(error, target)

    after_import(module_name, patch_if_it_fits)


@functools.cache
def _stand_in(target: str, original: Any) -> Callable[..., Any] | None:
    """None if this version of the framework does not fit, which must not cost a checkpoint."""
    module, _, name = target.partition(".")
    try:
        if module == "dcp_calls":  # the others' modules check for themselves
            from ..patching.fit import Need, check

            storage = "storage_reader" if name == "load" else "storage_writer"
            check("this torch", [Need(None, name, ("state_dict",), (storage,), found=original)])
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    except Exception as error:
        _leave(error, target)
        return None


def _leave(cause: Exception | str, target: str) -> None:
    from ..patching.fit import NO_ADAPTER, leave_to_framework

    leave_to_framework(cause, _CONSEQUENCES.get(target.partition(".")[0], NO_ADAPTER))
