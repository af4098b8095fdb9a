"""What the adapter relies on in torchtitan. It is checked before anything is changed."""

import os
from typing import Any

from ...errors import FastCkptError
from ...patching.fit import Need, check, inherits, names_in
from ...runs.namings import StepNaming

_MODULE = "torchtitan.components.checkpointer.dcp"
_ASYNC_MODES = ("disabled", "async", "async_with_pinned_mem")
_OPTIONS = ("folder", "states", "load_only", "keep_latest_k", "purge_exempt", "last_save_model_only")
_INTERNALS = ("async_mode", "pg", "stager", "save_future", "_storage")
# A subclass that overrides one of these has its own idea of what a step is, or of who saves and deletes it.
# TorchFT's does: its replicas are separate jobs that take turns at one folder.
_NOT_OVERRIDDEN = (
    "save",
    "_save",
    "_save_last_step",
    "dcp_save",
    "_wait_for_saving",
    "load",
    "_load_checkpoint",
    "_find_load_step",
    "_create_checkpoint_id",
    "_is_resumable_checkpoint",
    "_purge_stale_checkpoints",
    "_should_purge",
    "_is_purge_exempt",
)


def check_fit() -> None:
    """The checks that need no manager."""
    check("this torchtitan", _needs_of_the_class())


def check_torchtitan(manager: Any) -> type:
    """Return torchtitan's own class, or raise an error that says why `manager` does not fit."""
    check_fit()
    from torchtitan.components.checkpointer.dcp import CheckpointManager

    name = type(manager).__name__
    if not isinstance(manager, CheckpointManager):
        raise FastCkptError(f"fast-ckpt does not fit torchtitan's {name}, which is no CheckpointManager")
    for method in _NOT_OVERRIDDEN:
        if not inherits(manager, CheckpointManager, method):
            raise FastCkptError(f"fast-ckpt does not fit torchtitan's {name}, which overrides {method}")
    check("this torchtitan", names_in(manager, *_OPTIONS, *_INTERNALS))
    if manager.async_mode not in _ASYNC_MODES:
        raise FastCkptError(f"fast-ckpt does not know torchtitan's async_mode {manager.async_mode}")
    if os.path.basename(manager._create_checkpoint_id(1)) != StepNaming().name(1):
        raise FastCkptError("fast-ckpt does not know how this torchtitan names its checkpoints")
    return CheckpointManager


def _needs_of_the_class() -> list[Need]:
    def method(name: str, *parameters: str, **more: Any) -> Need:
        return Need(_MODULE, f"CheckpointManager.{name}", ("self", *parameters), **more)

    save_parameters = ("state_dict", "checkpoint_id", "async_mode", "enable_garbage_collection", "to_hf")
    load_parameters = ("states", "checkpoint_id", "from_hf", "from_quantized")
    return [
        *names_in(_MODULE, "MODEL", "OPTIMIZER", "GarbageCollector.collect", "AsyncSaveResponse"),
        method("save", "curr_step", "last_step", closed=True, mentions=("_save",)),
        method("_save", mentions=("_should_save", "_purge_stale_checkpoints", "dcp_save")),
        method("_should_save", "curr_step", "last_step"),
        method("_save_last_step", mentions=("dcp_save",)),
        method("dcp_save", *save_parameters, closed=True),
        method("load", "step", closed=True, mentions=("_create_checkpoint_id", "_load_checkpoint")),
        method("_load_checkpoint", *load_parameters, closed=True, mentions=("_flattened_model_states_sd",)),
        method("_create_checkpoint_id", "step"),
        method("maybe_wait_for_saving"),
        method("_close"),
    ]
