"""What the ranks of test_hugging_face_writer.py run."""

from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor


def save_and_load(directory: str, plugin: bool, seen: dict[str, Any], *, distributed: bool) -> None:
    """A distributed save is consolidated afterwards, as torchtitan's export is."""
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    whole = {"a": torch.randn(6, 4), "b": torch.randn(8).bfloat16(), "whole": torch.randn(4, 2)}
    state, mesh = dict(whole), init_device_mesh("cpu", (dist.get_world_size(),))
    if distributed:
        state |= {key: distribute_tensor(whole[key], mesh, [Shard(0)]) for key in "ab"}
    writer = dcp.HuggingFaceStorageWriter(
        path := f"{directory}/checkpoints/step-5",
        {"a": 1, "b": 1, "whole": 2},
        save_distributed=distributed,
        enable_consolidation=distributed,
    )
    dcp.save(state, storage_writer=writer)
    loaded = {key: torch.zeros(value.shape, dtype=value.dtype) for key, value in whole.items()}
    dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader(path))
    torch.testing.assert_close(loaded, whole, rtol=0, atol=0)
