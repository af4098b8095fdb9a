"""Takes a sharded state dict apart, and recognizes its structure from save to save."""

import copy
import operator
from dataclasses import dataclass, field
from typing import Any

from ..errors import SaveError
from .compat import mapping

_ShardedTensor = mapping.ShardedTensor
_object_traits = operator.attrgetter("key", "global_shape", "global_offset", "replica_id")


def _tensor_traits(shard: Any) -> tuple[Any, ...]:
    data = shard.data  # an `attrgetter` takes half as long again
    return (
        shard.key, shard.global_shape, shard.global_offset, shard.replica_id, shard.local_shape,
        shard.flattened_range, data.shape, data.dtype, data.__class__, data.layout,
    )  # fmt: skip


@dataclass
class Shards:
    tensors: list[Any] = field(default_factory=list)
    objects: list[Any] = field(default_factory=list)

    def signature(self) -> list[tuple[Any, ...]]:
        """All that a plan depends on. It holds no tensor, and no list that its owner could change."""
        for shard in self.tensors:
            if shard.data is None:
                raise SaveError(f"the ShardedTensor {shard.key} has no data")
        return [
            tuple([list(trait) if type(trait) is list else trait for trait in traits])
            if list in map(type, traits)
            else traits
            for traits in (*map(_tensor_traits, self.tensors), *map(_object_traits, self.objects))
        ]

    def match(self, signature: list[tuple[Any, ...]]) -> bool:
        if len(signature) != len(self.tensors) + len(self.objects):
            return False
        try:
            return all(map(operator.eq, map(_tensor_traits, self.tensors), signature)) and all(
                map(operator.eq, map(_object_traits, self.objects), signature[len(self.tensors) :])
            )
        except AttributeError:  # no data; planning will say so
            return False

    def copies(self) -> "Shards":
        """For Megatron's planning, which changes the shards that it is given."""
        return Shards(list(map(copy.copy, self.tensors)), list(map(copy.copy, self.objects)))


def split(state: dict[str, Any]) -> tuple[Shards, dict[str, Any]]:
    """The shards and the common state, as Megatron's `save_preprocess` finds them in five passes."""
    if not isinstance(state, dict):
        raise SaveError(f"a sharded state dict is a dict, not a {type(state).__name__}")
    shards = Shards()
    return shards, _collect(state, shards)


def _collect(container: Any, shards: Shards) -> Any:
    """Moves the shards under `container` to `shards`, and returns what is left."""
    is_dict = isinstance(container, dict)
    rest, add_tensor = {}, shards.tensors.append
    for key, value in container.items() if is_dict else enumerate(container):
        if type(value) is _ShardedTensor:
            add_tensor(value)
            continue
        if isinstance(value, mapping.ShardedTensorFactory):
            value = value.build()
        if isinstance(value, dict | list):
            if (left := _collect(value, shards)) or not value:
                rest[key] = left
        elif isinstance(value, _ShardedTensor):
            add_tensor(value)
        elif isinstance(value, mapping.ShardedObject):
            shards.objects.append(value)
        elif isinstance(value, mapping.ShardedBase):
            raise SaveError(f"{key!r} is a {type(value).__name__}, a kind of shard that cannot be saved here")
        elif not isinstance(value, mapping.LocalNonpersistentObject):
            rest[key] = value
    return rest if is_dict else list(rest.values())
