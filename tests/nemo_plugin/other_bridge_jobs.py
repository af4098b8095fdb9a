"""What the rank of test_other_bridges.py runs. It asks Bridge for a manager, and does not train."""

import importlib
from typing import Any

import pytest

from tests.nemo_plugin.bridge_jobs import MANAGER

NAMES = {
    "checkpointing": """
        save_checkpoint dist_checkpointing schedule_async_save torch shutil get_checkpoint_name
        ensure_directory_exists cleanup_old_non_persistent_checkpoint get_checkpoint_run_config_filename
        TorchDistLoadShardedStrategy _load_global_dist_base_checkpoint _load_base_checkpoint
        _resolve_checkpoint_iteration _get_non_persistent_iteration _record_dataloader_state_dir
        checkpoint_exists is_hf_checkpoint_dir is_checkpoint_iteration_directory
        _has_global_non_persistent_checkpoint
    """,
    "pretrain": "train",
    "train": "checkpoint_and_decide_exit save_checkpoint_and_time",
    "setup": "_should_load_checkpoint",
}


def without_each_name(directory: str, plugin: bool, seen: dict[str, Any]) -> None:
    from megatron.bridge.training import checkpointing
    from megatron.bridge.training.config import CheckpointConfig

    from megatron_plugin import FastCkptError
    from megatron_plugin.util import notices

    def manager(**options: Any) -> str:
        return type(
            checkpointing.create_checkpoint_manager(CheckpointConfig(save=directory, **options))
        ).__name__

    modules = {key: importlib.import_module(f"megatron.bridge.training.{key}") for key in NAMES}
    warnings: list[str] = []
    notices.logger.addFilter(lambda line: warnings.append(line.getMessage()))
    for module, name in [(modules[key], name) for key, names in NAMES.items() for name in names.split()]:
        warnings.clear()
        notices._given.clear()
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(module, name)
            before = dict(vars(checkpointing))
            assert manager() == manager() == "DefaultCheckpointManager", name
            assert [f"has no {name}" in warning for warning in warnings] == [True], warnings
            with pytest.raises(FastCkptError, match=f"has no {name}"):
                manager(custom_manager_class=MANAGER)
            assert all(vars(checkpointing)[key] is value for key, value in before.items()), name
    seen["with every name"] = [manager(), manager(custom_manager_class=MANAGER)]
