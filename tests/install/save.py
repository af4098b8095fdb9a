"""`save.py RUN`: saves and loads with PyTorch and with Megatron, then lists the modules that it has."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor

run, weights = Path(sys.argv[1]), torch.arange(64.0)

dcp.save({"weights": weights}, checkpoint_id=run / "step-1")  # With no process group.
state = {"weights": torch.zeros(64)}
dcp.load(state, checkpoint_id=run / "step-1")
assert torch.equal(state["weights"], weights)

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
(directory := run / "step-2").mkdir()
dist_checkpointing.save({"weights": ShardedTensor.from_rank_offsets("weights", weights)}, str(directory))
blank = ShardedTensor.from_rank_offsets("weights", torch.zeros(64))
assert torch.equal(dist_checkpointing.load({"weights": blank}, str(directory))["weights"], weights)
dist.destroy_process_group()

(run / "modules.txt").write_text("\n".join(sys.modules))
