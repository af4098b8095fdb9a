"""What this rank writes and where. Made together by all ranks, and kept while no structure changes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import Metadata, SavePlan, WriteItem
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from ..engine.resources import IoResources
from ..errors import SaveError
from ..format import container, tensors
from ..format.layout import Layout
from ..format.metadata import MetadataImage, data_file_name, new_tag
from ..ranks import Ranks
from ..stores.base import Target
from ..torch_private import storage_info
from . import compat
from .compat import mapping
from .contents import Contents
from .shards import Shards

Place = tuple[int, int, int]  # file, offset and length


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


class PlanContext(NamedTuple):
    """What a plan depends on besides the shards."""

    target: Target
    rank: int
    ranks: int
    parallelization_group: object


@dataclass
class Plan:
    signature: list[tuple[Any, ...]]
    context: PlanContext
    raw: list[int]  # the tensors that are copied as bytes; their frames come first
    pickled: list[Pickled]
    layout: Layout
    metadata: MetadataImage | None = None  # on the first rank
    file_counts: Sequence[int] = ()  # of each rank, on the first rank

    def data_files(self, tag: int) -> list[str]:
        counts = enumerate(self.file_counts)
        return [data_file_name(rank, file, tag) for rank, count in counts for file in range(count)]

    def sources(self, shards: Shards, context: PlanContext) -> list[torch.Tensor] | None:
        """One tensor per frame, or None if the plan no longer fits."""
        if context != self.context or not shards.match(self.signature):
            return None
        return self.fill(shards, [item.serialize(shards) for item in self.pickled])

    def fill(self, shards: Shards, pickles: list[bytes]) -> list[torch.Tensor] | None:
        all_tensors = shards.tensors
        sources = [all_tensors[index].data for index in self.raw]
        for content, frame in zip(pickles, self.layout.frames[len(self.raw) :], strict=True):
            if not container.fits_slot(len(content), frame.nbytes):
                return None
            sources.append(tensors.from_bytes(container.padded(content, frame.nbytes)))
        return sources


def make_plan(
    contents: Contents, context: PlanContext, resources: IoResources, ranks: Ranks, doing: str
) -> tuple[Plan, list[torch.Tensor]]:
    """Collective. Returns the plan and this save's sources."""

    def together(action: Callable[[], Any]) -> Any:
        return ranks.on_each(action, doing=doing)

    shards = contents.shards
    signature = together(shards.signature)
    planned = shards.copies()
    listed = [shard for shard in planned.tensors if not _is_empty_range(shard)] + planned.objects
    if contents.validates:
        together(lambda: contents.validate(listed, ranks))
    if contents.wrapper:
        together(lambda: compat.distribute(contents.wrapper, listed))

    def plan_locally() -> tuple[Plan, list[torch.Tensor] | None, SavePlan]:
        raw, pickled, dcp_plan = _items(planned)
        pickles = [item.serialize(shards) for item in pickled]
        stored: list[Any] = [item.tensor_data for item in dcp_plan.items[: len(raw)]]
        frames = [container.tensor_frame(data.properties.dtype, tuple(data.chunk.sizes)) for data in stored]
        frames += [container.bare_frame(container.slot_for(len(content))) for content in pickles]
        plan = Plan(signature, context, raw, pickled, resources.lay_out(frames, context.target))
        return plan, plan.fill(shards, pickles), dcp_plan

    plan, sources, dcp_plan = together(plan_locally)
    places = [
        (*place, frame.length) for place, frame in zip(plan.layout.places, plan.layout.frames, strict=True)
    ]
    gathered = ranks.gather_to_first((dcp_plan, places))
    metadata, plan.metadata = together(lambda: describe_checkpoint(gathered) if gathered else (None, None))
    plan.file_counts = [len({file for file, _, _ in theirs}) for _, theirs in gathered]
    saved_keys = ranks.from_first(set(metadata.state_dict_metadata) if metadata else set())
    together(lambda: _check_nothing_dropped(listed, saved_keys))
    return plan, sources


def describe_checkpoint(gathered: list[tuple[SavePlan, list[Place]]]) -> tuple[Metadata, MetadataImage]:
    """Rank 0's part of planning."""
    metadata, tag = compat.global_metadata([plan for plan, _ in gathered]), new_tag()
    empty, locations = list[tuple[MetadataIndex, object]](), list[tuple[MetadataIndex, object]]()
    for rank, (plan, places) in enumerate(gathered):
        names = {file: data_file_name(rank, file, tag) for file in {file for file, _, _ in places}}
        for item, (file, offset, length) in zip(plan.items, places, strict=True):
            # An empty shard may have a real one's offsets, and so its index. The last entry wins.
            is_empty = item.tensor_data and not all(item.tensor_data.chunk.sizes)
            (empty if is_empty else locations).append((item.index, storage_info(names[file], offset, length)))
    return metadata, MetadataImage(metadata, empty + locations, tag)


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
