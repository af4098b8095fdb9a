"""What the ranks of verl's Megatron manager run, with small stand-ins for the model, optimizer and bridge."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.transformer import TransformerConfig
from omegaconf import OmegaConf
from safetensors.torch import load_file
from transformers import LlamaConfig
from verl.utils.checkpoint import checkpoint_manager
from verl.utils.checkpoint.megatron_checkpoint_manager import MegatronCheckpointManager

from examples.megatron import on_cpu

on_cpu.install()


class Model(torch.nn.Linear):
    def sharded_state_dict(self, **_: Any) -> dict[str, Any]:
        return {}


class Optimizer:
    def __init__(self) -> None:
        self.moments = torch.zeros(4096)

    def sharded_state_dict(self, *_: Any, **__: Any) -> dict[str, Any]:
        place = (0, dist.get_rank(), dist.get_world_size())
        return {"moments": ShardedTensor.from_rank_offsets("moments", self.moments, place)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.moments = state["moments"]


class Bridge:
    def save_weights(self, models: list[Model], weights_path: str) -> None:
        from safetensors.torch import save_file

        if dist.get_rank() == 0:
            save_file(models[0].state_dict(), f"{weights_path}/model.safetensors")

    def load_weights(self, models: list[Model], weights_path: str) -> None:
        models[0].load_state_dict(load_file(f"{weights_path}/model.safetensors"))


def train(directory: str, plugin: bool, seen: dict[str, Any], *, until: int) -> None:
    """Each step adds 1 to every value, and is saved."""
    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel()
    model, optimizer, run = (
        Model(64, 64, bias=False).requires_grad_(False),
        Optimizer(),
        f"{directory}/checkpoints",
    )
    model.weight.zero_()
    contents = {"save_contents": ["model", "optimizer"], "load_contents": ["model", "optimizer"]}
    manager = MegatronCheckpointManager(
        config=SimpleNamespace(model=SimpleNamespace(path="")),
        checkpoint_config=OmegaConf.create(contents | {"async_save": False}),
        model_config=None,
        transformer_config=TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1),
        role="actor",
        model=[model],
        arch="LlamaForCausalLM",
        hf_config=LlamaConfig(),
        param_dtype=torch.float32,
        share_embeddings_and_output_weights=False,
        processing_class=None,
        optimizer=optimizer,
        optimizer_scheduler=None,
        use_distributed_optimizer=False,
        bridge=Bridge(),
    )
    if latest := checkpoint_manager.find_latest_ckpt_path(run):
        manager.load_checkpoint(f"{latest}/actor")
    seen["start"] = model.weight.unique().tolist(), optimizer.moments.unique().tolist()
    for step in range(int(model.weight[0, 0]) + 1, until + 1):
        model.weight += 1
        optimizer.moments += 1
        manager.save_checkpoint(f"{run}/global_step_{step}/actor", global_step=step, max_ckpt_to_keep=2)
        dist.barrier()
        if dist.get_rank() == 0:
            with open(f"{run}/latest_checkpointed_iteration.txt", "w") as tracker:
                tracker.write(str(step))
