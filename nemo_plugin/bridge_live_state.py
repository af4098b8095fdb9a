"""Asks Megatron Bridge for its state, for the check of a resume."""

import os
from typing import Any

from megatron.bridge.training import checkpointing

from megatron_plugin.mcore.live_state import has_optimizer, left_out, live_state, sharded_state
from megatron_plugin.resume_check.parts import LiveState, Load


def ask(step: dict[str, Any], load: Load) -> LiveState:
    """`step` has the arguments of `train_step`."""
    config, model = step["global_state"].cfg, checkpointing.unwrap_model(step["model"])
    no_optimizer = None if config.checkpoint.load_optim else "load_optim"
    if os.path.basename(load.path) == "release":
        no_optimizer = "a release checkpoint"
    new_schedule = "override_opt_param_scheduler" if config.scheduler.override_opt_param_scheduler else None
    not_loaded = left_out(load, no_optimizer=no_optimizer, new_schedule=new_schedule)
    optimizer, scheduler = (
        (step["optimizer"], step["scheduler"]) if has_optimizer(not_loaded) else (None, None)
    )
    group = checkpointing._checkpoint_dp_cp_group(checkpointing.get_pg_collection(model))
    state = sharded_state(load, model, optimizer, scheduler, group)
    if any(sizes := checkpointing._get_model_glu_interleave_sizes(model, config)):
        for name in [name for name in state if name.startswith("model")]:
            state[name] = checkpointing._process_state_dict_for_model_glu_interleaving(
                state[name], *sizes, interleave=False, use_megatron_fsdp=False
            )
    return live_state(load, state, not_loaded)
