"""Asks torchtitan's manager for its state, for the check of a resume."""

import re
from typing import Any

from torchtitan.components.checkpointer import dcp as titan

from ...resume_check.dcp_state import dcp_part
from ...resume_check.parts import LiveState, Load

# Asked for its state, a data loader starts its workers and fetches batches.
_DATA_LOADER = "dataloader"


def ask(manager: Any, loaded: list[str], load: Load) -> LiveState:
    """`loaded` names the parts that the user's options have let the manager load."""
    states = {name: manager.states[name] for name in loaded if name != _DATA_LOADER}
    return LiveState(
        [dcp_part(manager._flattened_model_states_sd(states), load.path)],
        not_loaded={name: _under(name) for name in manager.states if name not in loaded},
        not_compared={_DATA_LOADER: _under(_DATA_LOADER)} if _DATA_LOADER in loaded else {},
        takes_only_weights=loaded == [titan.MODEL],
    )


def _under(name: str) -> str:
    return rf"^{re.escape(name)}(\.|$)"
