"""Takes apart a state that `dcp.save` would save."""

from collections.abc import Collection
from typing import Any

from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint.stateful import Stateful

from ..engine.device import Device
from .check import random_streams_kept
from .shards import Shard, ShardedPart


def dcp_part(
    state: dict[str, Any], path: str, *, required: Collection[str] = (), prefix: str = ""
) -> ShardedPart:
    planner = _planner(state)
    part = ShardedPart(path, [], required=required, prefix=prefix)
    for item in planner.create_local_plan().items:
        key = item.index.fqn
        if stored := item.tensor_data:
            data: Any = planner.resolve_data(item)
            box = tuple(stored.chunk.offsets), tuple(stored.chunk.sizes)
            part.shards.append(Shard(key, data, box, tuple(stored.size)))
        else:
            part.objects[key] = planner.state_dict[key]
    return part


def keys_of(state: dict[str, Any]) -> set[str]:
    """Return the keys of which this rank holds a part."""
    with random_streams_kept(Device()):
        return {item.index.fqn for item in _planner(state).create_local_plan().items}


def _planner(state: dict[str, Any]) -> DefaultSavePlanner:
    planner = DefaultSavePlanner()
    planner.set_up_planner({k: v.state_dict() if isinstance(v, Stateful) else v for k, v in state.items()})
    return planner
