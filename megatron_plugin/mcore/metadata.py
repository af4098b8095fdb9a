"""Rank 0's part of planning a Megatron save: the `.metadata` for what all ranks write.

Tensors whose shards plainly tile them are listed directly. All else goes through Megatron's planner, so in
any doubt the verdict and the error are its own.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import SavePlan, WriteItem
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from ..dcp.files import locate
from ..format.index import Chunk, Extent, TensorEntry
from ..format.metadata import MetadataImage, data_file_name
from ..format.table import Form, form_of
from ..saving.plan import Place
from . import compat

Point = tuple[int, ...]
Row = tuple[
    str, torch.dtype, Point, Point, Point
]  # key, dtype, whole shape, and the shard's corner and sizes


class Share(NamedTuple):
    """What one rank writes, in the order of its frames."""

    rows: list[Row]
    objects: list[str]
    empty_plan: SavePlan  # has what else Megatron's planner wants from this rank


def row_of(item: Any) -> Row:
    stored = item.tensor_data
    box = (tuple(stored.chunk.offsets), tuple(stored.chunk.sizes))
    return (item.index.fqn, stored.properties.dtype, tuple(stored.size), *box)


def describe_checkpoint(gathered: list[tuple[Share, list[Place]]]) -> tuple[set[str], MetadataImage]:
    """The keys that are saved, and their `.metadata`."""
    tensors, doubtful = _entries(gathered)
    is_tiled = functools.cache(_is_tiled)
    doubtful.update(key for key, entry in tensors.items() if not is_tiled(form_of(entry)))
    doubtful.update(key for share, _ in gathered for key in share.objects if key in tensors)
    for key in doubtful:
        del tensors[key]

    plans, placed, properties = [], [], functools.cache(lambda dtype: TensorProperties(dtype=dtype))
    for share, places in gathered:
        rest = [number for number, row in enumerate(share.rows) if row[0] in doubtful] if doubtful else []
        items = [write_item(share.rows[number], properties) for number in rest]
        items += [WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO) for key in share.objects]
        plans.append(compat.with_items(share.empty_plan, items))
        placed.append((items, [places[number] for number in rest] + places[len(share.rows) :]))
    metadata = compat.global_metadata(plans)
    keys = {*tensors, *metadata.state_dict_metadata}
    return keys, MetadataImage(metadata, locate(placed), tensors)


def _entries(gathered: list[tuple[Share, list[Place]]]) -> tuple[dict[str, TensorEntry], set[str]]:
    """All tensors, and the keys whose shards disagree or share a corner."""
    tensors, doubtful, new = dict[str, Any](), set[str](), tuple.__new__  # twice as fast as a constructor
    for rank, (share, places) in enumerate(gathered):
        names = {file: data_file_name(rank, file) for file in {place[0] for place in places}}
        for (key, dtype, shape, corner, sizes), (file, offset, length) in zip(
            share.rows, places, strict=False
        ):
            chunk = new(Chunk, (corner, sizes, new(Extent, (names[file], offset, length, False))))
            if not (entry := tensors.get(key)):
                tensors[key] = new(TensorEntry, (dtype, shape, {corner: chunk}))
            elif entry.chunks.setdefault(corner, chunk) is not chunk or entry[:2] != (dtype, shape):
                doubtful.add(key)
    return tensors, doubtful


def _is_tiled(form: Form) -> bool:
    """Whether the shards, whose corners all differ, are the cells of a grid over the whole tensor."""
    _, shape, boxes = form
    if any(len(point) != len(shape) for point in itertools.chain(*boxes)):
        return False
    cells = []
    for axis, whole in enumerate(shape):
        runs, reached = sorted({(corner[axis], sizes[axis]) for corner, sizes in boxes}), 0
        for start, size in runs:
            if start != reached or size <= 0:
                return False
            reached += size
        if reached != whole:
            return False
        cells.append(len(runs))
    return math.prod(cells) == len(boxes)


def write_item(row: Row, properties: Callable[[torch.dtype], TensorProperties]) -> WriteItem:
    key, dtype, shape, corner, sizes = row
    chunk = ChunkStorageMetadata(torch.Size(corner), torch.Size(sizes))
    stored = TensorWriteData(chunk, properties(dtype), torch.Size(shape))
    return WriteItem(MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=stored)
