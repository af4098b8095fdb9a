"""Finds the sets of ranks that want the same bytes. The first rank does this for all."""

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class ReplicaSet(NamedTuple):
    """Ranks that all want some items, which no other rank wants."""

    members: tuple[int, ...]
    items: list[int]  # as positions in one member's own list


def replica_sets(wanted: Sequence[Sequence[Hashable]]) -> list[list[ReplicaSet]]:
    """Each rank's sets, from each rank's distinct items.

    If every rank works through its sets in this order, none waits for ever, and sets without a common
    member work at the same time.
    """
    wanters: dict[Hashable, list[int]] = {}
    for rank, items in enumerate(wanted):
        for item in items:
            wanters.setdefault(item, []).append(rank)
    numbers: dict[tuple[int, ...], int] = {}
    number_of = {
        item: numbers.setdefault(tuple(ranks), len(numbers)) for item, ranks in wanters.items() if ranks[1:]
    }
    members, turns = list(numbers), _turns(list(numbers), len(wanted))
    of_each_rank = []
    for items in wanted:
        own: dict[int, list[int]] = {}
        for position, item in enumerate(items):
            if (number := number_of.get(item)) is not None:
                own.setdefault(number, []).append(position)
        of_each_rank.append([ReplicaSet(members[n], own[n]) for n in sorted(own, key=turns.__getitem__)])
    return of_each_rank


def _turns(sets: list[tuple[int, ...]], ranks: int) -> list[int]:
    """Each set takes the first turn that none of its members has. A turn is a bit."""
    taken, turns = [0] * ranks, []
    for members in sets:
        busy = functools.reduce(operator.or_, (taken[member] for member in members))
        turns.append(turn := ~busy & (busy + 1))
        for member in members:
            taken[member] |= turn
    return turns
