"""A small GPT and its optimizer in plain Megatron Core, split over all ranks, without the plugin."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.optimizer import (
    get_param_id_to_sharded_param_map,
    optim_state_to_sharding_state,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

VOCABULARY = 1024
SEQUENCE_LENGTH = 16


class Training:
    def __init__(self, layers: int, hidden_size: int, seed: int) -> None:
        dist.init_process_group("gloo")
        parallel_state.initialize_model_parallel(tensor_model_parallel_size=dist.get_world_size())
        model_parallel_cuda_manual_seed(seed)
        torch.manual_seed(seed)
        config = TransformerConfig(
            num_layers=layers,
            hidden_size=hidden_size,
            num_attention_heads=8,
            tensor_model_parallel_size=dist.get_world_size(),
            use_cpu_initialization=True,
            hidden_dropout=0.0,
            attention_dropout=0.0,
        )
        self.model = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, SEQUENCE_LENGTH)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-4, fused=True)

    def step(self, number: int) -> float:
        """Learns to count, on a batch that depends on `number` alone, and returns the loss."""
        positions = torch.arange(SEQUENCE_LENGTH).expand(2, -1)
        tokens = positions + number % 4
        future = torch.ones(1, 1, SEQUENCE_LENGTH, SEQUENCE_LENGTH, dtype=torch.bool).triu(1)
        loss = self.model(tokens, positions, future, labels=tokens + 1).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    def sharded_state(self) -> dict[str, Any]:
        """What to save, or to load into. Adam has its state only after a first step."""
        model, optimizer = self.model.sharded_state_dict(), self.optimizer.state_dict()
        shards = get_param_id_to_sharded_param_map(model, self.model.parameters())
        steps = {index: state["step"] for index, state in optimizer["state"].items()}
        optim_state_to_sharding_state(optimizer, shards, exclude_keys=("step",))
        return {"model": model, "optimizer": optimizer, "adam_steps": steps}

    def restore(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        for index, step in state["adam_steps"].items():
            state["optimizer"]["state"][index]["step"] = step
        self.optimizer.load_state_dict(state["optimizer"])
