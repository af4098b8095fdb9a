"""Asks a Lightning trainer for its state, for the check of a resume."""

import os
from typing import Any

from ...format.names import LIGHTNING_STATE
from ...resume_check.dcp_state import dcp_part
from ...resume_check.files import TorchFilePart
from ...resume_check.parts import LiveState, Load

_PROGRESS = ("lr_schedulers", "global_step")


def ask(trainer: Any, load: Load) -> LiveState:
    """The hooks of a save run, because they may rename, drop or swap what it holds."""
    state = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    if os.path.isdir(load.path):
        optimizers = {f"optimizer_{number}": own for number, own in enumerate(state["optimizer_states"])}
        shards = dcp_part({"state_dict": state["state_dict"]} | optimizers, load.path)
        return LiveState([shards, TorchFilePart(os.path.join(load.path, LIGHTNING_STATE), state, _PROGRESS)])
    if not (state["state_dict"] or load.ranks.is_first):  # A sharded model is gathered on the first rank.
        return LiveState([])
    sections = ["state_dict", *_PROGRESS]
    if all(state["optimizer_states"]) or load.ranks.is_first:  # So is a sharded optimizer.
        sections.append("optimizer_states")
    return LiveState([TorchFilePart(load.path, state, sections)])
