"""verl's FSDP manager without Ray: `torchrun ... -m examples.trainers.with_verl RUN STEPS`."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

from examples.trainers.models import tiny_llama, tokens

run, steps, start = sys.argv[1], int(sys.argv[2]), 0
dist.init_process_group("gloo")
model = fully_shard(tiny_llama(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.AdamW(model.parameters())
manager = FSDPCheckpointManager(model, optimizer)
if latest := find_latest_ckpt_path(run):
    manager.load_checkpoint(f"{latest}/actor")
    start = int(latest.rpartition("_")[2])
for step in range(start + 1, steps + 1):
    model(tokens(step), labels=tokens(step)).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        manager.save_checkpoint(f"{run}/global_step_{step}/actor", global_step=step)
        if dist.get_rank() == 0:
            Path(run, "latest_checkpointed_iteration.txt").write_text(str(step))
dist.destroy_process_group()
