"""Everything in Megatron Bridge that the manager replaces or reads, for saving and for loading."""

from megatron_plugin.mcore.publishing import SAVE_CHECKPOINT
from megatron_plugin.patching.fit import Need, check, names_in

_TRAINING = "megatron.bridge.training"
_CHECKPOINTING = f"{_TRAINING}.checkpointing"
_OPTIONS = (
    *("save", "load", "pretrained_checkpoint", "finetune", "ckpt_step", "exit_on_missing_checkpoint"),
    *("ckpt_format", "async_save", "save_optim", "save_retain_interval"),
    *("non_persistent_ckpt_type", "non_persistent_global_ckpt_dir"),
)


def check_bridge() -> None:
    check("this Megatron Bridge", needs())


def needs() -> list[Need]:
    return [
        Need(f"{_TRAINING}.config", "CheckpointConfig", parameters=_OPTIONS),
        *_of_saving(),
        *_of_loading(),
        *_of_local_tier(),
    ]


def _of_saving() -> list[Need]:
    saver = ("save_checkpoint",)
    return [
        Need(_CHECKPOINTING, "DefaultCheckpointManager.__init__", ("self", "checkpoint_config"), closed=True),
        Need(
            _CHECKPOINTING,
            "DefaultCheckpointManager.save",
            leading=("self", "ctx", "callback_manager"),
            closed=True,
            mentions=saver,
            rebinds=saver,
        ),
        Need(_CHECKPOINTING, "save_checkpoint", **SAVE_CHECKPOINT),
        Need(_CHECKPOINTING, "get_checkpoint_run_config_filename"),
        Need(f"{_TRAINING}.state", "GlobalState.__init__", mentions=("_async_calls_queue",)),
        *names_in(f"{_TRAINING}.state", "GlobalState.wandb_logger", "GlobalState.tensorboard_logger"),
        Need(f"{_TRAINING}.pretrain", "train", parameters=("model", "checkpoint_manager", "global_state")),
    ]


def _of_loading() -> list[Need]:
    return [
        Need(_CHECKPOINTING, "DefaultCheckpointManager.load", leading=("self", "ctx"), closed=True),
        Need(
            _CHECKPOINTING,
            "_load_global_dist_base_checkpoint",
            mentions=("dist_checkpointing",),
            rebinds=("dist_checkpointing", "TorchDistLoadShardedStrategy"),
        ),
        Need(_CHECKPOINTING, "_load_base_checkpoint", leading=("load_dir",)),
        Need(
            _CHECKPOINTING, "_resolve_checkpoint_iteration", ("load_dir", "ckpt_step_override"), closed=True
        ),
        Need(
            _CHECKPOINTING,
            "_get_non_persistent_iteration",
            leading=("non_persistent_global_dir", "non_persistent_ckpt_type"),
        ),
        *names_in(
            _CHECKPOINTING,
            "checkpoint_exists",
            "is_hf_checkpoint_dir",
            "is_checkpoint_iteration_directory",
            "_has_global_non_persistent_checkpoint",
        ),
    ]


def _of_local_tier() -> list[Need]:
    return [
        Need(f"{_TRAINING}.train", "checkpoint_and_decide_exit", parameters=("state", "checkpoint_manager")),
        Need(f"{_TRAINING}.train", "save_checkpoint_and_time", parameters=("state", "non_persistent_ckpt")),
        Need(f"{_TRAINING}.setup", "_should_load_checkpoint", leading=("cfg",)),
        Need(_CHECKPOINTING, "_record_dataloader_state_dir"),
    ]
