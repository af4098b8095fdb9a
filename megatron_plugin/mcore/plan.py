"""Plans a save of Megatron's sharded state."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..errors import SaveError
from ..format import tensors
from ..saving.plan import Plan, Planning, file_count
from . import compat
from .compat import mapping
from .metadata import Row, Share, describe_checkpoint, row_of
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
    is_changed = wrapper or any(shard.flattened_range is not None for shard in shards.tensors)
    planned = shards.copies() if is_changed else shards
    listed = [shard for shard in planned.tensors if not _is_empty_range(shard)] + planned.objects
    if validate:
        together(lambda: validate(listed))
    if wrapper:
        together(lambda: compat.distribute(wrapper, listed))

    def plan_locally() -> tuple[Plan, list[torch.Tensor] | None, Share]:
        raw, pickled, share = share_of(planned)
        pickles = [item.serialize(shards) for item in pickled]
        layout = planning.lay_out(((row[1], row[4]) for row in share.rows[: len(raw)]), pickles)
        plan = Plan(signature, planning.context, raw, pickled, layout)
        return plan, sources_for(plan, shards, pickles), share

    plan, sources, share = together(plan_locally)
    gathered = ranks.gather_to_first((share, plan.places()))
    keys, plan.metadata = together(lambda: describe_checkpoint(gathered) if gathered else (set(), None))
    plan.file_counts = [file_count(places) for _, places in gathered]
    saved_keys = ranks.from_first(keys)
    together(lambda: _check_nothing_dropped(listed, saved_keys))
    return plan, sources


def _is_empty_range(shard: Any) -> bool:
    return shard.flattened_range is not None and shard.flattened_range.start == shard.flattened_range.stop


def share_of(shards: Shards) -> tuple[list[int], list[Pickled], Share]:
    """This rank's raw tensors, its pickled items, and the description of both in that order."""
    rows: dict[int, Row] = {}
    flattened: dict[str, list[int]] = {}
    opaque, is_opaque = list[int](), dict[object, bool]()
    boxes: dict[object, Any] = {}  # one object for equal shapes, which keeps the pickle small
    for index, shard in enumerate(shards.tensors):
        if not mapping.is_main_replica(shard.replica_id) or _is_empty_range(shard):
            continue
        data = shard.data
        if (kind := (type(data), data.dtype, data.layout, data.is_nested)) not in is_opaque:
            is_opaque[kind] = tensors.kind_of(data) is tensors.Kind.OPAQUE
        if is_opaque[kind]:
            opaque.append(index)
        if shard.flattened_range is not None:
            flattened.setdefault(shard.key, []).append(index)
            continue
        if data.shape != tuple(shard.local_shape):
            raise SaveError(f"{shard.key} has shape {tuple(data.shape)}, not {shard.local_shape}")
        box = (tuple(shard.global_shape), tuple(shard.global_offset), stored_shape(shard))
        if not (known := boxes.get(box)):
            known = boxes[box] = [tuple(map(operator.index, point)) for point in box]  # they may be numpy's
        rows[index] = (shard.key, kind[1], *known)
    base = compat.plan_flattened(
        {key: [shards.tensors[i] for i in group] for key, group in flattened.items()}
    )
    in_ranges = (index for group in flattened.values() for index in group)
    rows.update(zip(in_ranges, map(row_of, base.items), strict=True))

    last = [rows.pop(index) for index in opaque]
    pickled = [Pickled([index], row[4]) for index, row in zip(opaque, last, strict=True)]
    objects: dict[str, list[int]] = {}
    for index, shard in enumerate(shards.objects):
        if mapping.is_main_replica(shard.replica_id):
            objects.setdefault(shard.unique_key, []).append(index)
    pickled += map(Pickled, objects.values())
    return list(rows), pickled, Share([*rows.values(), *last], list(objects), compat.with_items(base, []))


def stored_shape(shard: Any) -> tuple[int, ...]:
    return (1,) * shard.prepend_axis_num + tuple(shard.local_shape)


def _check_nothing_dropped(shards: list[Any], saved_keys: set[str]) -> None:
    for shard in shards:
        if (key := getattr(shard, "unique_key", shard.key)) not in saved_keys:
            raise SaveError(
                f"no rank holds the main replica of {key}, so it would not be saved. If the structure "
                "has changed, a fully parallel wrapper's cached distribution is stale: turn that cache off"
            )
