"""What the adapter relies on in DeepSpeed. The switch's own patches are the only ones."""

from typing import Any

from ...errors import FastCkptError
from ...patching.fit import Need, check, names_in
from ...timing.clock import Clock
from ..shared import Adapters

_MODULE = "deepspeed.runtime.engine"
_OPTIONS = ("use_node_local_storage", "zero_nvme_offload_optimizer", "load_universal_checkpoint")


def check_fit() -> None:
    check("this DeepSpeed", _needs())


def _attach(engine: Any, clock: Clock) -> Any:
    check_fit()
    from deepspeed.runtime.checkpoint_engine import TorchCheckpointEngine

    from .adapter import DeepSpeedAdapter

    if (
        type(theirs := engine.checkpoint_engine) is not TorchCheckpointEngine
        or not theirs.zipfile_serialization
    ):
        raise FastCkptError(f"DeepSpeed's config has chosen its own way to save, {type(theirs).__name__}")
    if engine.use_node_local_storage() or engine.zero_nvme_offload_optimizer():
        raise FastCkptError("fast-ckpt does not fit DeepSpeed with use_node_local_storage or NVMe offload")
    return DeepSpeedAdapter(clock)


adapters = Adapters(_attach)


def _needs() -> list[Need]:
    save, load = "DeepSpeedEngine.save_checkpoint", "DeepSpeedEngine.load_checkpoint"
    return [
        *names_in(_MODULE, *(f"DeepSpeedEngine.{name}" for name in _OPTIONS)),
        Need(_MODULE, save, ("self", "save_dir", "tag"), ("save_latest",), mentions=("checkpoint_engine",)),
        Need(_MODULE, load, ("self", "load_dir", "tag"), ("load_optimizer_states", "load_module_only")),
        Need(_MODULE, "DeepSpeedEngine._write_latest_tag", ("save_dir", "tag"), closed=True),
        Need(_MODULE, "DeepSpeedEngine._get_zero_ckpt_name", ("self", "checkpoints_path", "tag")),
        Need(_MODULE, "TorchCheckpointEngine.load", ("self", "path", "map_location"), closed=True),
        Need(_MODULE, "TorchCheckpointEngine.save", ("self", "state_dict", "path"), closed=True),
    ]
