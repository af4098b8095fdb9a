"""The state in stock_checkpoints/. Run this module from the root to add the installed version's."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing import ShardedTensor

from megatron_plugin.mcore import compat
from tests.support.sharded import per_rank, stock_save, whole

DIRECTORY = Path(__file__).parent / "stock_checkpoints"


def tensors():
    grid = torch.arange(24.0).view(4, 6)
    return {"bf16": grid.bfloat16(), "transposed": grid.t(), "scalar": torch.tensor(7), "layers": grid + 1}


def sharded(state):
    layers = [
        ShardedTensor.from_rank_offsets("layers", row, (0, index, 4), prepend_axis_num=1)
        for index, row in enumerate(state["layers"])
    ]
    return {**whole(state), "layers": layers, "object": per_rank("object", {"seed": 3})}


if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    DIRECTORY.mkdir(exist_ok=True)
    os.chdir(DIRECTORY)  # stock stores the path that it is given
    stock_save({**sharded(tensors()), "iteration": 5}, ".".join(map(str, compat.VERSION)))
