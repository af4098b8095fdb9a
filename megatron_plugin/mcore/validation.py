"""Megatron's check that the ranks' shards cover each tensor once, with a short cut for when they plainly do.

Megatron sends every shard's description to every rank, and counts with a tensor per key. Here plain
tuples go to rank 0 alone. In any doubt Megatron's own check runs, so the verdict and the error are its own.
"""

import functools
import itertools
import operator
from collections.abc import Iterable
from typing import Any

from ..distributed.ranks import Ranks
from . import compat
from .compat import mapping

Shape = tuple[int, ...]
# Equal on all shards of a key: dtype and global shape, the cells per axis, and one cell's size.
Grid = tuple[object, Shape | None, Shape]
Row = tuple[str, Grid | None, Shape, bool]  # the key, its grid if known, the offset, and whether it is main
_layout = operator.attrgetter(
    "dtype", "global_shape", "local_shape", "axis_fragmentations", "prepend_axis_num"
)


def validate(shards: list[Any], ranks: Ranks, common: Any = None) -> None:
    """Collective, but raises on rank 0 alone, as Megatron does."""
    gathered = ranks.gather_to_first(rows_of(shards))
    is_plain = ranks.from_first(plainly_covered(itertools.chain.from_iterable(gathered)))
    compat.validate(None if is_plain else shards, common)


def rows_of(shards: list[Any]) -> list[Row]:
    grids: dict[object, Grid | None] = {}  # shared, which also keeps the pickle small

    def grid_of(shard: Any) -> Grid | None:
        if type(shard) is not mapping.ShardedTensor or shard.flattened_range is not None:
            return grids.setdefault(grid := _grid(shard), grid)
        try:
            return grids[_layout(shard)]
        except KeyError:
            return grids.setdefault(_layout(shard), _grid(shard))
        except TypeError:  # a shape that is a list
            return _grid(shard)

    is_main = mapping.is_main_replica
    return [
        (shard.key, grid_of(shard), tuple(shard.global_offset), is_main(shard.replica_id)) for shard in shards
    ]


def plainly_covered(rows: Iterable[Row]) -> bool:
    keys: dict[str, tuple[Grid, list[Shape]]] = {}
    for key, grid, offset, is_main in rows:
        if grid is None:
            return False
        first_grid, offsets = keys.get(key) or keys.setdefault(key, (grid, []))
        if grid != first_grid:
            return False
        if is_main:
            offsets.append(offset)
    corners = functools.cache(_corners)
    # Megatron leaves uneven shards to torch's planner.
    return all(
        cells is None or sorted(offsets) == corners(cells, size)
        for (_, cells, size), offsets in keys.values()
    )


def _grid(shard: Any) -> Grid | None:
    whole = tuple(shard.global_shape)
    if type(shard) is mapping.ShardedObject:
        return None, whole, (1,) * len(whole)
    if type(shard) is not mapping.ShardedTensor or shard.flattened_range is not None:
        return None
    if shard.axis_fragmentations is None:
        return (shard.dtype, whole), None, ()
    size = (1,) * shard.prepend_axis_num + tuple(shard.local_shape)
    if not all(size) or len(size) != len(shard.axis_fragmentations):
        return None
    return (shard.dtype, whole, shard.prepend_axis_num), tuple(shard.axis_fragmentations), size


def _corners(cells: Shape, size: Shape) -> list[Shape]:
    return list(itertools.product(*(range(0, n * step, step) for n, step in zip(cells, size, strict=True))))
