"""Counts the ranks that share this node, by their host names."""

import hashlib
import socket

import torch.distributed as dist

from ..distributed.ranks import Ranks
from . import budget
from .resources import all_resources

_HASH_BYTES = 6  # A float64 holds that many exactly.


def count_ranks_on_node(ranks: Ranks, *, doing: str) -> None:
    """Collective: one fixed-size all-gather. Memory and thread budgets, earlier ones too, then follow it."""
    if ranks.size == 1:  # Its neighbours may be jobs of their own, of which only the launcher knows.
        return
    host = int.from_bytes(hashlib.blake2s(socket.gethostname().encode(), digest_size=_HASH_BYTES).digest())
    count = ranks.gather_rows([host], doing=doing).view(-1).tolist().count(host)
    before = budget.local_ranks()
    if ranks.size == dist.get_world_size():
        budget.counted_in_job = count
    else:  # The node may have other ranks too.
        budget.counted_in_group = max(budget.counted_in_group, count)
    if (now := budget.local_ranks()) != before:
        for resources in all_resources():
            resources.share_node(before, now)
