"""Asks one of verl's FSDP managers for its state, for the check of a resume."""

import os
from typing import Any

from ...resume_check.files import TorchFilePart
from ...resume_check.parts import LiveState, Load


def why_not(manager: Any) -> str | None:
    from torch.distributed.fsdp import FSDPModule

    return None if isinstance(getattr(manager, "model", None), FSDPModule) else "under verl, it needs FSDP2"


def ask(manager: Any, load: Load) -> LiveState:
    def path(part: str) -> str:
        return os.path.join(load.path, f"{part}_world_size_{load.ranks.size}_rank_{load.ranks.rank}.pt")

    state = LiveState([])
    owners = {"model": ("model", manager.model), "optimizer": ("optim", manager.optimizer)}
    for name, (part, owner) in owners.items():
        if getattr(manager, f"should_load_{name}"):
            state.parts.append(TorchFilePart(path(part), owner.state_dict(), prefix=f"{name}."))
        else:
            state.not_loaded[f"the {name} (load_contents)"] = rf"^{name}\."
    if not manager.should_load_extra:
        state.not_loaded["the schedule (load_contents)"] = r"^lr_scheduler\."
    elif manager.lr_scheduler is not None:
        extra = {"lr_scheduler": manager.lr_scheduler.state_dict()}
        state.parts.append(TorchFilePart(path("extra_state"), extra, list(extra)))
    return state
