"""Megatron's sharded state as the check of a resume needs it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import LoadError
from ..resume_check.parts import LiveState, Load, Values
from ..resume_check.shards import Shard, ShardedPart
from ..resume_check.values import leaves, plain_values
from .compat import mapping
from .plan import stored_shape

# These match the names of tensors and of values.
_OPTIMIZER = r"(^|\.)optimizer\.|^opt_param_scheduler\.|^lr_schedulers\."
_PROGRESS = rf"{_OPTIMIZER}|^global_step$"
_FLATTENED = r"(^|\.)optimizer\.(state|distributed)\."
_SCHEDULE = r"^opt_param_scheduler\.(?!num_steps$)|\.param_groups\.\d+\.(?!step$)"

_SECTIONS = ("optimizer", "opt_param_scheduler", "lr_schedulers", "global_step")
# The rest of an optimizer's values describe its layout, which a resume may change.
_OF_THE_OPTIMIZER = re.compile(r"\.(param_groups\.\d+\.(?!params$)|grad_scaler\.|common_step$)")


@dataclass(frozen=True)
class LoadedShards:
    """What a load has read besides tensors. It is taken at once, because the trainer changes it in place."""

    path: str
    content_metadata: dict[str, Any] | None
    values: dict[str, object]

    @classmethod
    def of(cls, path: str, loaded: Any) -> "LoadedShards":
        state = loaded[0] if isinstance(loaded, tuple) else loaded  # It may come with the missing keys.
        metadata = state.get("content_metadata")
        return cls(path, metadata and dict(metadata), _values(state))


def loaded_shards(load: Load) -> LoadedShards:
    if not load.shards:
        raise LoadError(f"{load.path} was not loaded through Megatron Core's sharded state")
    return load.shards


def left_out(load: Load, *, no_optimizer: str | None, new_schedule: str | None = None) -> dict[str, str]:
    """Say what the user has chosen not to load. Each argument names its option, if that is set."""
    if reason := ("fine-tuning" if not load.continues else no_optimizer):
        return {f"the optimizer and its schedule ({reason})": _OPTIMIZER if load.continues else _PROGRESS}
    return {f"the schedule's options ({new_schedule})": _SCHEDULE} if new_schedule else {}


def has_optimizer(not_loaded: dict[str, str]) -> bool:
    return not {_OPTIMIZER, _PROGRESS} & set(not_loaded.values())


def sharded_state(
    load: Load, model: Sequence[Any], optimizer: Any, scheduler: Any, group: Any
) -> dict[str, Any]:
    """Collective. Return the state that Megatron-LM and Bridge would save in the checkpoint's own format."""
    metadata = (loaded_shards(load).content_metadata or {}) | {"dp_cp_group": group}
    names = ["model"] if len(model) == 1 else [f"model{number}" for number in range(len(model))]
    state = {
        name: chunk.sharded_state_dict(metadata=metadata) for name, chunk in zip(names, model, strict=True)
    }
    if optimizer is not None and not getattr(optimizer, "is_stub_optimizer", False):
        state["optimizer"] = optimizer.sharded_state_dict(state, metadata=metadata)
    if scheduler is not None:
        state["opt_param_scheduler"] = scheduler.state_dict()
    return state


def live_state(load: Load, state: dict[str, Any], not_loaded: dict[str, str]) -> LiveState:
    loaded, values = loaded_shards(load), _values(state)
    if not load.ranks.is_first:  # Only the first rank's parameter groups are saved for certain.
        values = {name: value for name, value in values.items() if ".param_groups." not in name}
    shards, not_compared = [], {}
    for shard, is_padding in _tensors(state):
        if shard.flattened_range is None:
            box = tuple(map(int, shard.global_offset)), tuple(map(int, stored_shape(shard)))
            shape = None if shard.allow_shape_mismatch else tuple(map(int, shard.global_shape))
            shards.append(Shard(shard.key, shard.data, box, shape, is_padding))
        else:
            not_compared["the optimizer's tensors, which are saved in flattened ranges"] = _FLATTENED
    return LiveState(
        [ShardedPart(loaded.path, shards), Values(values, loaded.values)], not_loaded, not_compared
    )


def _tensors(node: Any, is_padding: bool = False) -> Iterator[tuple[Any, bool]]:
    """The distributed optimizer saves uninitialized memory between its parameters, marked as padding."""
    if isinstance(node, mapping.ShardedTensorFactory):
        node = node.build()
    if isinstance(node, mapping.ShardedTensor):
        yield node, is_padding
    elif isinstance(node, dict):
        mark = node.get("padding")
        is_padding = isinstance(mark, mapping.LocalNonpersistentObject) and mark.unwrap() is True
        for value in node.values():
            yield from _tensors(value, is_padding)
    elif isinstance(node, list):
        for value in node:
            yield from _tensors(value)


def _values(state: dict[str, Any]) -> dict[str, object]:
    values: dict[str, object] = {}
    for name, value in _unwrapped({key: state[key] for key in _SECTIONS if key in state}):
        if not name.startswith("optimizer.") or _OF_THE_OPTIMIZER.search(name):
            values |= plain_values(value, name)
    return values


def _unwrapped(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in leaves(node, prefix):
        if isinstance(value, mapping.ShardedObject):
            yield from _unwrapped(value.data, name)
        else:
            yield name, value
