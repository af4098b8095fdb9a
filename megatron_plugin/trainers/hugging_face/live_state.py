"""Asks Hugging Face's Trainer for its state, for the check of a resume."""

import os
import re
from typing import Any

from ...format.trackers import DEEPSPEED_TRACKER
from ...resume_check.files import SafetensorsPart, TorchFilePart
from ...resume_check.parts import LiveState, Load
from ..deepspeed import live_state as deepspeed

_WEIGHTS = re.compile(r"(adapter_)?model(-[0-9]+-of-[0-9]+)?\.safetensors")
_NO_NAME = "^$"  # It goes with a part that is left out wholly.


def why_not(trainer: Any) -> str | None:
    if trainer.is_fsdp_enabled or getattr(trainer, "is_distributed_loading_by_transformers", False):
        return "the Trainer gathers a sharded model's state only to save it"
    return None


def ask(trainer: Any, load: Load) -> LiveState:
    if trainer.is_deepspeed_enabled:
        return _of_deepspeed(trainer, load.path)
    names = sorted(os.listdir(load.path))
    state = LiveState([])
    if weights := list(filter(_WEIGHTS.fullmatch, names)):
        state.parts.append(SafetensorsPart(load.path, weights, _weights(trainer)))
    else:
        state.not_compared["the weights, which are not in the usual safetensors files"] = _NO_NAME
    owners = {
        "optimizer": trainer.optimizer,
        "scheduler": trainer.lr_scheduler,
        "scaler": trainer.accelerator.scaler,
    }
    for name, owner in owners.items():
        if owner is not None and f"{name}.pt" in names:
            state.parts.append(_file(load.path, name, owner))
        elif owner is not None:
            state.not_compared[f"the {name}, which starts anew because there is no {name}.pt"] = _NO_NAME
    return state


def _file(directory: str, name: str, owner: Any) -> TorchFilePart:
    return TorchFilePart(os.path.join(directory, f"{name}.pt"), owner.state_dict(), prefix=f"{name}.")


def _weights(trainer: Any) -> dict[str, Any]:
    """Return them under the names that `save_pretrained` gives them."""
    from transformers import PreTrainedModel, modeling_utils

    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    if not isinstance(model, PreTrainedModel):
        if not hasattr(model, "peft_config"):
            return trainer.model.state_dict()
        from peft import get_peft_model_state_dict

        return get_peft_model_state_dict(model)
    if getattr(model, "_hf_peft_config_loaded", False):
        return {f"base_model.model.{name}": value for name, value in model.get_adapter_state_dict().items()}
    weights = modeling_utils.remove_tied_weights_from_state_dict(model.state_dict(), model)
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    return modeling_utils.revert_weight_conversion(
        model, {k: v for k, v in weights.items() if k not in ignored}
    )


def _of_deepspeed(trainer: Any, path: str) -> LiveState:
    engine = trainer.model_wrapped
    if reason := deepspeed.why_not(engine):
        raise ValueError(reason)
    with open(os.path.join(path, DEEPSPEED_TRACKER)) as tracker:
        state = deepspeed.ask(engine, os.path.join(path, tracker.read().strip()), {})
    if os.path.exists(os.path.join(path, "scheduler.pt")):  # It is the Trainer's, and not DeepSpeed's.
        state.parts.append(_file(path, "scheduler", trainer.lr_scheduler))
    return state
