"""Every patch of Hugging Face's Trainer besides the switch's own, and all that the adapter relies on."""

from typing import Any

from ...distributed.ranks import Ranks
from ...errors import FastCkptError
from ...patching.fit import Need, check, names_in
from ...patching.patch import patch
from ...timing.clock import Clock
from ...util.paths import is_url
from ..shared import Adapters, with_our_writer
from .adapter import WRITERS, TrainerAdapter

_MODULE = "transformers.trainer"
_CALLERS_OF_TORCH_SAVE = ("_save", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")
_FSDP_SAVES = ("save_fsdp_model", "save_fsdp_optimizer")
# Each goes to this method of the adapter.
_HOOKED = {
    "_maybe_log_save_evaluate": "after_step",
    "_finalize_training": "finalize",
    "_load_best_model": "loads.load_best_model",
    "_load_from_checkpoint": "loads.load_weights",
    "_load_optimizer_and_scheduler": "loads.load_optimizer",
    "_prepare_for_training": "loads.load_the_rest",
}


def check_fit() -> None:
    check("this transformers", _needs())


def _attach(trainer: Any, clock: Clock) -> TrainerAdapter:
    check_fit()
    import transformers.trainer as module

    arguments = trainer.args
    if arguments.world_size != Ranks().size or arguments.device.type not in ("cpu", "cuda"):
        raise FastCkptError(f"fast-ckpt does not fit a Trainer whose ranks run on {arguments.device.type}")
    if arguments.save_on_each_node or is_url(arguments.output_dir):
        raise FastCkptError("fast-ckpt needs a Trainer whose output_dir is one directory for all nodes")
    for name, method in _HOOKED.items():
        patch(module.Trainer, name, adapters.hook(method))
    for name in _CALLERS_OF_TORCH_SAVE:
        patch(module.Trainer, name, with_our_writer)
    for name in _FSDP_SAVES:
        patch(module, name, with_our_writer)
    if clock.config.check_resume and hasattr(module.Trainer, "_run_epoch"):
        patch(module.Trainer, "_run_epoch", adapters.hook("run_epoch"))
    return TrainerAdapter(trainer, clock)


adapters = Adapters(_attach)


def _needs() -> list[Need]:
    def method(name: str, *parameters: str, **more: Any) -> Need:
        return Need(_MODULE, f"Trainer.{name}", ("self", *parameters), **more)

    replaced = ("os", "dist", "rotate_checkpoints")
    return [
        *names_in(_MODULE, "Trainer._get_output_dir", "TrainerCallback.on_save"),
        *(method(name) for name in _HOOKED),
        *(method(name, "output_dir") for name in WRITERS),
        *(method(name, rebinds=("torch",)) for name in _CALLERS_OF_TORCH_SAVE),
        *(Need(_MODULE, name, rebinds=("torch",)) for name in _FSDP_SAVES),
        method("_load_from_checkpoint", rebinds=("safetensors",)),
        method("_load_optimizer_and_scheduler", rebinds=("torch",)),
        method("train", "resume_from_checkpoint", mentions=("get_last_checkpoint",)),
        method("_maybe_log_save_evaluate", mentions=("_save_checkpoint", "on_save")),
        method(
            "_save_checkpoint",
            "model",
            "trial",
            closed=True,
            rebinds=replaced,
            mentions=(*WRITERS, "rotate_checkpoints", "_push_from_checkpoint", "save_to_json"),
        ),
    ]
