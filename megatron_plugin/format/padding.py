"""Finds the shards that Megatron's distributed optimizer saves as padding, which is uninitialized memory."""

import itertools
import re

from .index import Extent, TensorEntry

_BUCKET = re.compile(r"(^|\.)optimizer\.distributed\..*\.gbuf_idx_[0-9]+\..*\.bucket_idx_[0-9]+\.")
_RANK = re.compile(r"__[0-9]+_")
_PARAMETER_ALIGNMENT = 64


def padding_of(key: str, entry: TensorEntry) -> set[Extent]:
    """Parameters start on multiples of 64, so only padding or a rank's first shard starts elsewhere."""
    if len(entry.shape) != 1 or not _BUCKET.search(key):
        return set()
    padding = set()
    for before, chunk in itertools.pairwise(sorted(entry.chunks.values())):
        ranks = [match[0] for shard in (before, chunk) if (match := _RANK.match(shard.extent.file))]
        if (start := chunk.offsets[0] % _PARAMETER_ALIGNMENT) and len(ranks) == 2 and ranks[0] == ranks[1]:
            if start + chunk.sizes[0] > _PARAMETER_ALIGNMENT:
                return set()  # not the layout that we know
            padding.add(chunk.extent)
    return padding
