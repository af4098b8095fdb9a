"""Every patch of verl besides the switch's own, and all that the adapters rely on."""

import sys
from typing import Any

from ...distributed.ranks import Ranks
from ...errors import FastCkptError
from ...patching.fit import Need, check, names_in
from ...patching.patch import patch
from ...timing.clock import Clock
from ..shared import Adapters
from .driver import PpoDriver
from .worker import WorkerAdapter

_BASE = "verl.utils.checkpoint.checkpoint_manager"
_MEGATRON = "verl.utils.checkpoint.megatron_checkpoint_manager"
_MANAGERS = {
    "verl.utils.checkpoint.fsdp_checkpoint_manager": "FSDPCheckpointManager",
    _MEGATRON: "MegatronCheckpointManager",
}
_DRIVERS = {"verl.trainer.ppo.ray_trainer": "RayPPOTrainer", "verl.trainer.ppo.v1.trainer_base": "PPOTrainer"}
_ROTATIONS = ("ensure_checkpoint_capacity", "register_checkpoint")
_SAVE = ("self", "local_path", "hdfs_path", "global_step", "max_ckpt_to_keep")


def _attach_worker(manager: Any, clock: Clock) -> WorkerAdapter:
    megatrons = getattr(sys.modules.get(_MEGATRON), "MegatronCheckpointManager", ())
    is_megatron = isinstance(manager, megatrons)
    own = _defining_class(manager, "save_checkpoint")
    needs = [
        *_needs_of_manager(own, is_megatron=is_megatron),
        *names_in(
            manager,
            "previous_saved_paths",
            "remove_previous_save_local_path",
            *(f"should_load_{part}" for part in ("model", "optimizer", "extra")),
        ),
    ]
    if is_megatron:
        needs.append(Need(manager, "checkpoint_config.async_save"))
    check("this verl", needs)
    if manager.world_size != Ranks().size:
        raise FastCkptError("fast-ckpt does not fit a manager of verl that only some ranks have")
    for name in _ROTATIONS:
        patch(sys.modules[_BASE].BaseCheckpointManager, name, workers.hook("rotate"))
    if is_megatron:
        patch(own, "_finalize_save", workers.hook("finalize_save"))
    return WorkerAdapter(clock, is_megatron=is_megatron)


def _attach_driver(trainer: Any, clock: Clock) -> PpoDriver:
    own = _defining_class(trainer, "_save_checkpoint")
    options = names_in(trainer, "config.trainer.default_local_dir", "config.trainer.resume_mode")
    check("this verl", [*options, *_needs_of_driver(own)])
    return PpoDriver(clock)


workers, drivers = Adapters(_attach_worker), Adapters(_attach_driver)


def check_fit() -> None:
    """The checks that need no object, for those of verl's classes that are imported."""
    needs = []
    for module, name in _MANAGERS.items():
        if own := getattr(sys.modules.get(module), name, None):
            needs += _needs_of_manager(own, is_megatron=module == _MEGATRON)
    for module, name in _DRIVERS.items():
        if own := getattr(sys.modules.get(module), name, None):
            needs += _needs_of_driver(own)
    check("this verl", needs)


def _needs_of_manager(own: type, *, is_megatron: bool) -> list[Need]:
    needs = [
        *names_in(_BASE, *(f"BaseCheckpointManager.{name}" for name in _ROTATIONS)),
        Need(own, "load_checkpoint", ("self", "local_path"), rebinds=() if is_megatron else ("torch",)),
        Need(own, "save_checkpoint", _SAVE, closed=True, rebinds=() if is_megatron else ("torch",)),
    ]
    if is_megatron:
        needs.append(Need(own, "_finalize_save", parameters=("local_path",)))
    return needs


def _needs_of_driver(own: type) -> list[Need]:
    return [
        Need(own, "_save_checkpoint", ("self",), closed=True, rebinds=("open",), mentions=("open",)),
        Need(own, "_load_checkpoint", ("self",), closed=True, mentions=("find_latest_ckpt_path",)),
    ]


def _defining_class(owner: object, method: str) -> type:
    """The class whose method the switch has patched, which a subclass may override and call."""
    return next(kind for kind in type(owner).__mro__ if hasattr(vars(kind).get(method), "patch_of"))
