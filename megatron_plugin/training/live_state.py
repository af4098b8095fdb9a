"""Asks Megatron-LM for its state, for the check of a resume."""

import os
from collections.abc import Callable
from typing import Any

from megatron.core import parallel_state
from megatron.training import checkpointing, global_vars

from ..mcore.live_state import has_optimizer, left_out, live_state, sharded_state
from ..resume_check.parts import LiveState, Load


def ask(step: dict[str, Any], option: Callable[[str], Any], group: Any, load: Load) -> LiveState:
    """`step` has the arguments of `train_step`. `option` and `group` are those of the load."""
    no_optimizer = "--no-load-optim" if option("no_load_optim") or option("load_optim") is False else None
    if os.path.basename(load.path) == "release":
        no_optimizer = "a release checkpoint"
    overrides = getattr(step["opt_param_scheduler"], "override_opt_param_scheduler", False)
    not_loaded = left_out(
        load, no_optimizer=no_optimizer, new_schedule="--override-opt-param-scheduler" if overrides else None
    )
    optimizer, scheduler = (
        (step["optimizer"], step["opt_param_scheduler"]) if has_optimizer(not_loaded) else (None, None)
    )
    group = group or parallel_state.get_data_parallel_group(with_context_parallel=True)
    state = sharded_state(load, checkpointing.unwrap_model(step["model"]), optimizer, scheduler, group)
    if hasattr(checkpointing, "prepare_glu_checkpoint_for_save"):
        state = checkpointing.prepare_glu_checkpoint_for_save(state, global_vars.get_args())
    return live_state(load, state, not_loaded)
