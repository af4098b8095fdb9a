"""Finds the rings of ranks that want the same bytes. The first rank does this for all."""

import array
import collections
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..distributed.ring import Seat

# A block makes one hop for each member, so a ring grows past this only while each member has a block to read.
_SMALL_RING = 64
_BLOCK_BYTES = 4 << 20

Offer = tuple[int, object]  # an item's bytes, and what tells it from all others


class Share(NamedTuple):
    """A rank's seat in a ring, and the items that all of that ring want."""

    seat: Seat
    items: list[int]  # as positions among this rank's offers


def shares_of_each_rank(offers: Iterable[Sequence[Offer]]) -> list[list[Share]]:
    """`offers` has each rank's distinct items.

    If every rank works through its shares in this order, none waits for ever, and rings without a common
    member work at the same time.
    """
    numbers, wanted = dict[Offer, int](), list[Sequence[int]]()
    wanters = collections.defaultdict[int, "array.array[int]"](functools.partial(array.array, "I"))
    for rank, items in enumerate(offers):
        wanted.append(array.array("I", [numbers.setdefault(item, len(numbers)) for item in items]))
        for number in wanted[-1]:
            wanters[number].append(rank)
    sets, set_of, set_bytes = dict[bytes, int](), dict[int, int](), collections.Counter[int]()
    for (nbytes, _), number in numbers.items():
        if len(wanters[number]) > 1:
            set_of[number] = sets.setdefault(wanters[number].tobytes(), len(sets))
            set_bytes[set_of[number]] += nbytes

    seats: list[dict[int, tuple[int, Seat]]] = [{} for _ in wanted]  # each rank's turn and seat, by set
    taken = [0] * len(wanted)
    for members, number in sets.items():
        for ring in _rings(array.array("I", members), set_bytes[number]):
            turn = _take_turn(ring, taken)
            for position, member in enumerate(ring):
                seat = Seat(len(ring), position, ring[position - 1], ring[(position + 1) % len(ring)])
                seats[member][number] = turn, seat
    return [_shares(own, items, set_of) for own, items in zip(seats, wanted, strict=True)]


def _rings(members: Sequence[int], nbytes: int) -> list[Sequence[int]]:
    count = -(-len(members) // max(_SMALL_RING, nbytes // _BLOCK_BYTES))
    return [members[n * len(members) // count : (n + 1) * len(members) // count] for n in range(count)]


def _take_turn(ring: Sequence[int], taken: list[int]) -> int:
    """The first turn that none of the ring's members has. A turn is a bit of what each rank has `taken`."""
    busy = functools.reduce(operator.or_, (taken[member] for member in ring))
    turn = ~busy & (busy + 1)
    for member in ring:
        taken[member] |= turn
    return turn


def _shares(seats: dict[int, tuple[int, Seat]], items: Sequence[int], set_of: dict[int, int]) -> list[Share]:
    shares = {number: Share(seats[number][1], []) for number in sorted(seats, key=seats.__getitem__)}
    for position, item in enumerate(items):
        if item in set_of:
            shares[set_of[item]].items.append(position)
    return list(shares.values())
