"""Asks a DeepSpeed engine for its state, for the check of a resume."""

import os
import re
from collections.abc import Mapping
from typing import Any

from ...resume_check.files import TorchFilePart
from ...resume_check.parts import LiveState, Part

_OF_ZERO = "optimizer_state_dict"
# These describe the job and the release, and a load does not take them from the checkpoint.
_OPTIONS = ("ds_version", "clip_grad", "zero_stage")


def why_not(engine: Any) -> str | None:
    if getattr(engine, "has_moe_layers", False) or getattr(engine, "pipeline_parallelism", False):
        return "DeepSpeed keeps experts and pipeline stages in files of their own"
    return None


def ask(engine: Any, path: str, options: Mapping[str, Any]) -> LiveState:
    """`path` is the tag's directory, and `options` has the arguments of `load_checkpoint`."""
    only_module = options.get("load_module_only") and "load_module_only"
    no_optimizer = only_module or (not options.get("load_optimizer_states", True) and "load_optimizer_states")
    no_schedule = only_module or (
        not options.get("load_lr_scheduler_states", True) and "load_lr_scheduler_states"
    )
    state, not_loaded, parts = {"module": engine.module_state_dict()}, {}, list[Part]()
    if no_schedule:
        not_loaded[f"the schedule ({no_schedule})"] = r"^lr_scheduler\."
    elif engine.lr_scheduler is not None:
        state["lr_scheduler"] = engine.lr_scheduler.state_dict()
    if not only_module:
        state["global_steps"] = engine.global_steps
    if no_optimizer:
        not_loaded[f"the optimizer ({no_optimizer})"] = r"^optimizer"
    elif engine.optimizer is not None:
        own = {key: value for key, value in engine.optimizer.state_dict().items() if key not in _OPTIONS}
        if os.path.exists(file := _zero_file(engine, path)):
            parts.append(TorchFilePart(file, {_OF_ZERO: own}, [_OF_ZERO]))
        else:
            state["optimizer"] = own
    parts.append(TorchFilePart(engine._get_ckpt_name(*os.path.split(path)), state, list(state)))
    not_compared = {}
    if engine.zero_optimization_partition_weights():  # The file has an empty tensor in the place of each.
        names = "|".join(
            re.escape(name) for name, _ in engine.module.named_parameters(remove_duplicate=False)
        )
        not_compared["the weights, of which ZeRO 3 saves only the optimizer's copy"] = rf"^module\.({names})$"
    return LiveState(parts, not_loaded, not_compared)


def _zero_file(engine: Any, path: str) -> str:
    """It is empty for an optimizer that is not partitioned."""
    is_partitioned = hasattr(engine.optimizer, "dp_process_group")
    return engine._get_zero_ckpt_name(*os.path.split(path)) if is_partitioned else ""
