"""What the ranks of test_bridge.py run: the example's real `pretrain`."""

import contextlib
import runpy
import sys
from typing import Any

from examples.bridge import on_cpu
from tests.nemo_plugin import faults
from tests.support.attempts import watch_attempts

on_cpu.install()

MANAGER = "nemo_plugin.bridge.FastCheckpointManager"


def train(
    directory: str,
    plugin: bool,
    seen: dict[str, Any],
    *,
    register: bool = True,
    until: int | None = None,
    killed_after: int | None = None,
    steps: int | None = None,
    skip_train: bool = False,
    **checkpoint: Any,
) -> None:
    from megatron.bridge.training import checkpointing

    from examples.bridge import pretrain as example

    def forward_step(state: Any, data_iterator: Any, model: Any, return_schedule_plan: bool = False) -> Any:
        if state.train_state.step == 5:  # after two polls of the first save
            faults.release.set()
        if state.train_state.step == killed_after:
            faults.die_together()
        return example.forward_step(state, data_iterator, model, return_schedule_plan)

    watch_attempts(checkpointing, "_load_base_checkpoint", seen.setdefault("alive", []).append)
    if plugin:
        checkpoint["custom_manager_class"] = MANAGER
    if plugin and register:
        import nemo_plugin.bridge  # noqa: F401
    configuration = example.configuration(directory, **checkpoint)
    configuration.train.exit_interval = until
    if steps:
        configuration.train.train_iters = steps
        configuration.scheduler.override_opt_param_scheduler = True
    configuration.validation.skip_train = skip_train
    with contextlib.suppress(SystemExit) if until else contextlib.nullcontext():
        example.pretrain(configuration, forward_step)


def script(directory: str, plugin: bool, seen: dict[str, Any]) -> None:
    sys.argv = ["pretrain.py", directory]
    runpy.run_module("examples.bridge.pretrain", run_name="__main__")


def export(directory: str, plugin: bool, seen: dict[str, Any]) -> None:
    """Takes a Hugging Face model into Megatron, and saves its weights back."""
    import torch
    from megatron.bridge.models.conversion.auto_bridge import AutoBridge
    from megatron.bridge.models.gpt_provider import local_layer_spec
    from megatron.bridge.models.llama import llama_bridge  # noqa: F401

    from examples.trainers.models import tiny_llama

    torch.distributed.init_process_group("gloo")
    tiny_llama().save_pretrained(source := f"{directory}/source")
    bridge = AutoBridge.from_hf_pretrained(source)
    provider = bridge.to_megatron_provider()
    provider.transformer_layer_spec, provider.use_cpu_initialization = local_layer_spec, True
    provider.gradient_accumulation_fusion = provider.persist_layer_norm = provider.apply_rope_fusion = False
    provider.finalize()
    model = provider.provide_distributed_model(wrap_with_ddp=False)
    bridge.save_hf_weights(model, f"{directory}/checkpoints/step-5", show_progress=False)
