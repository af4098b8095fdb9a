"""Plans a save of Megatron's sharded state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import Metadata, SavePlan, WriteItem
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from ..errors import SaveError
from ..format import tensors
from ..format.metadata import MetadataImage
from . import compat
from .compat import mapping
from .plan import Place, Plan, Planning, describe_files, file_count
from .shards import Shards


class Pickled(NamedTuple):
    """An item that goes through `torch.save`: the objects of one key, or an opaque tensor of `shape`."""

    members: list[int]
    shape: tuple[int, ...] | None = None

    def serialize(self, shards: Shards) -> bytes:
        if self.shape is not None:
            return tensors.serialize_opaque(shards.tensors[self.members[0]].data, self.shape)
        try:
            return tensors.serialize([shards.objects[member].data for member in self.members])
        except Exception as error:
            raise SaveError(f"cannot pickle {shards.objects[self.members[0]].key}: {error}") from error


def sources_for(plan: Plan, shards: Shards, pickles: list[bytes] | None = None) -> list[torch.Tensor] | None:
    if pickles is None:
        pickles = [item.serialize(shards) for item in plan.pickled]
    all_tensors = shards.tensors
    return plan.sources([all_tensors[index].data for index in plan.raw], pickles)


def make_plan(
    shards: Shards, planning: Planning, validate: Callable[[list[Any]], None] | None, wrapper: Any
) -> tuple[Plan, list[torch.Tensor] | None]:
    """Collective. Returns the plan and this save's sources."""
    ranks, together = planning.ranks, planning.together
    signature = together(shards.signature)
    planned = shards.copies()
    listed = [shard for shard in planned.tensors if not _is_empty_range(shard)] + planned.objects
    if validate:
        together(lambda: validate(listed))
    if wrapper:
        together(lambda: compat.distribute(wrapper, listed))

    def plan_locally() -> tuple[Plan, list[torch.Tensor] | None, SavePlan]:
        raw, pickled, dcp_plan = _items(planned)
        pickles = [item.serialize(shards) for item in pickled]
        plan = Plan(
            signature, planning.context, raw, pickled, planning.lay_out(dcp_plan.items[: len(raw)], pickles)
        )
        return plan, sources_for(plan, shards, pickles), dcp_plan

    plan, sources, dcp_plan = together(plan_locally)
    gathered = ranks.gather_to_first((dcp_plan, plan.places()))
    metadata, plan.metadata = together(lambda: describe_checkpoint(gathered) if gathered else (None, None))
    plan.file_counts = [file_count(places) for _, places in gathered]
    saved_keys = ranks.from_first(set(metadata.state_dict_metadata) if metadata else set())
    together(lambda: _check_nothing_dropped(listed, saved_keys))
    return plan, sources


def describe_checkpoint(gathered: list[tuple[SavePlan, list[Place]]]) -> tuple[Metadata, MetadataImage]:
    """Rank 0's part of planning."""
    metadata = compat.global_metadata([plan for plan, _ in gathered])
    return metadata, describe_files(metadata, [(plan.items, places) for plan, places in gathered])


def _is_empty_range(shard: Any) -> bool:
    return shard.flattened_range is not None and shard.flattened_range.start == shard.flattened_range.stop


def _items(shards: Shards) -> tuple[list[int], list[Pickled], SavePlan]:
    """This rank's items, raw ones first."""
    items: dict[int, WriteItem] = {}
    flattened: dict[str, list[int]] = {}
    properties: dict[torch.dtype, TensorProperties] = {}  # shared, which keeps `.metadata` small
    originals = [shard.data for shard in shards.tensors]
    for index, shard in enumerate(shards.tensors):
        if not mapping.is_main_replica(shard.replica_id) or _is_empty_range(shard):
            continue
        if shard.flattened_range is not None:
            flattened.setdefault(shard.key, []).append(index)
            continue
        if shard.data.shape != tuple(shard.local_shape):
            raise SaveError(f"{shard.key} has shape {tuple(shard.data.shape)}, not {shard.local_shape}")
        dtype = shard.data.dtype
        chunk = ChunkStorageMetadata(torch.Size(shard.global_offset), torch.Size(stored_shape(shard)))
        kind = properties.get(dtype) or properties.setdefault(dtype, TensorProperties(dtype=dtype))
        stored = TensorWriteData(chunk, kind, torch.Size(shard.global_shape))
        items[index] = WriteItem(
            MetadataIndex(shard.key, chunk.offsets), WriteItemType.SHARD, tensor_data=stored
        )
    base = compat.plan_flattened(
        {key: [shards.tensors[i] for i in group] for key, group in flattened.items()}
    )
    items.update(zip((index for group in flattened.values() for index in group), base.items, strict=True))

    opaque = {index for index in items if tensors.kind_of(originals[index]) is tensors.Kind.OPAQUE}
    raw = [index for index in items if index not in opaque]
    pickled = [Pickled([index], _item_shape(items[index])) for index in sorted(opaque)]
    ordered = [items[index] for index in (*raw, *sorted(opaque))]
    objects: dict[str, list[int]] = {}
    for index, shard in enumerate(shards.objects):
        if mapping.is_main_replica(shard.replica_id):
            objects.setdefault(shard.unique_key, []).append(index)
    pickled += map(Pickled, objects.values())
    ordered += [WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO) for key in objects]
    return raw, pickled, compat.with_items(base, ordered)


def _item_shape(item: Any) -> tuple[int, ...]:
    return tuple(item.tensor_data.chunk.sizes)


def stored_shape(shard: Any) -> tuple[int, ...]:
    return (1,) * shard.prepend_axis_num + tuple(shard.local_shape)


def _check_nothing_dropped(shards: list[Any], saved_keys: set[str]) -> None:
    for shard in shards:
        if (key := getattr(shard, "unique_key", shard.key)) not in saved_keys:
            raise SaveError(
                f"no rank holds the main replica of {key}, so it would not be saved. If the structure "
                "has changed, a fully parallel wrapper's cached distribution is stale: turn that cache off"
            )
