"""Everything in megatron.training that the flag replaces or reads, for saving and for loading."""

import inspect

from megatron.training import checkpointing, training

from ..mcore.publishing import SAVE_CHECKPOINT
from ..patching.fit import Need, names_in
from .internals import HAS_STATE_TRACKER

_PACKAGE = "megatron.training"


def needs(*, local_tier: bool) -> list[Need]:
    return [*_of_arguments(), *_of_saving(), *_of_loading(), *(_of_local_tier() if local_tier else ())]


def _of_arguments() -> list[Need]:
    return [
        Need(f"{_PACKAGE}.arguments", "add_megatron_arguments"),
        Need(f"{_PACKAGE}.arguments", "parse_args"),
        *names_in(f"{_PACKAGE}.global_vars", "_GLOBAL_ARGS", "get_tensorboard_writer"),
    ]


def _of_saving() -> list[Need]:
    listed = [
        Need(training, "train", parameters=("model", "optimizer")),
        Need(training, "save_checkpoint_and_time", leading=("iteration",)),
        Need(training, "checkpoint_and_decide_exit"),
        Need(training, "get_wandb_writer", closed=True),
        Need(checkpointing, "save_checkpoint", ("iteration",), **SAVE_CHECKPOINT),
        Need(f"{_PACKAGE}.one_logger_utils", "on_save_checkpoint_end", ("save_checkpoint_duration",)),
        *names_in(
            f"{_PACKAGE}.async_utils",
            "_async_calls_queue",
            "schedule_async_save",
            "init_persistent_async_worker",
            "reset_persistent_async_worker",
            "maybe_finalize_async_save",
        ),
    ]
    if hasattr(checkpointing, "wandb_utils"):
        listed.append(Need(checkpointing.wandb_utils, "on_save_checkpoint_success"))
    if HAS_STATE_TRACKER:
        listed.append(Need(f"{_PACKAGE}.utils.checkpoint_utils", "get_checkpoint_run_config_filename"))
        listed.append(Need(f"{_PACKAGE}.config.container", "__name__"))
    return listed


def _of_loading() -> list[Need]:
    reading = ("dist_checkpointing",)
    listed = [
        *names_in(checkpointing, "load_checkpoint", "checkpoint_exists"),
        Need(checkpointing, "_load_base_checkpoint", leading=("load_dir",)),
        Need(
            checkpointing,
            "_load_global_dist_base_checkpoint",
            parameters=("iteration",),
            mentions=reading,
            rebinds=reading,
        ),
        Need(checkpointing, "read_metadata", leading=("tracker_filename",)),
        Need(checkpointing, "_get_non_persistent_iteration", leading=("non_persistent_global_dir",)),
    ]
    if HAS_STATE_TRACKER:
        listed.append(Need(checkpointing, "_resolve_load_iteration", ("load_dir",), ("ckpt_step",)))
    if hasattr(checkpointing, "read_frozen_resume_iteration"):
        listed.append(Need(checkpointing, "read_frozen_resume_iteration", leading=("save_dir",)))
    return listed


def _of_local_tier() -> list[Need]:
    """A local save passes the arguments of the step's last call on to `save_checkpoint_and_time`."""
    after_step = getattr(training, "checkpoint_and_decide_exit", None)
    given = inspect.signature(after_step).parameters if after_step else ()
    passed = tuple(name for name in given if name != "callback_manager")
    return [
        Need(training, "checkpoint_and_decide_exit", parameters=("iteration",)),
        Need(training, "save_checkpoint_and_time", parameters=(*passed, "non_persistent_ckpt")),
        Need(checkpointing, "save_checkpoint", parameters=("non_persistent_ckpt",)),
    ]
