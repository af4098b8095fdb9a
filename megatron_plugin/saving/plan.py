"""What this rank writes and where. Made together by all ranks, and kept while no structure changes."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch.distributed.checkpoint import WriteItem
from torch.distributed.checkpoint.metadata import MetadataIndex

from ..distributed.ranks import Ranks
from ..engine.resources import IoResources
from ..format import container, tensors
from ..format.layout import Layout
from ..format.metadata import MetadataImage, data_file_name
from ..stores.base import Target
from ..util.torch_private import storage_info

T = TypeVar("T")
Place = tuple[int, int, int]  # file, offset and length


class PlanContext(NamedTuple):
    """What a plan depends on besides the state's structure."""

    target: Target
    rank: int
    ranks: int
    grouping: object


@dataclass
class Plan:
    signature: list[Any]
    context: PlanContext
    raw: list[Any]  # how to find the tensors that are copied as bytes; their frames come first
    pickled: list[Any]  # and the items that go through `torch.save`
    layout: Layout
    number: int = 0  # the same on all ranks that made it together
    metadata: MetadataImage | None = None  # at least on the first rank
    file_counts: Sequence[int] = ()  # of each rank, on the first rank

    def data_files(self, tag: int | None) -> list[str]:
        counts = enumerate(self.file_counts)
        return [data_file_name(rank, file, tag) for rank, count in counts for file in range(count)]

    def places(self) -> list[Place]:
        pairs = zip(self.layout.places, self.layout.frames, strict=True)
        return [(*place, frame.length) for place, frame in pairs]

    def sources(self, raw: list[torch.Tensor], pickles: list[bytes]) -> list[torch.Tensor] | None:
        """One tensor per frame, or None if a pickle has outgrown its slot."""
        for content, frame in zip(pickles, self.layout.frames[len(raw) :], strict=True):
            if not container.fits_slot(len(content), frame.nbytes):
                return None
            raw.append(tensors.from_bytes(container.padded(content, frame.nbytes)))
        return raw


class Planning(NamedTuple):
    """What making a plan needs."""

    context: PlanContext
    resources: IoResources
    ranks: Ranks
    doing: str

    def together(self, action: Callable[[], T]) -> T:
        return self.ranks.on_each(action, doing=self.doing)

    def lay_out(self, raw: Iterable[tuple[torch.dtype, tuple[int, ...]]], pickles: list[bytes]) -> Layout:
        """`raw` has each tensor's dtype and shape."""
        frames = list(itertools.starmap(container.tensor_frame, raw))
        frames += [container.bare_frame(container.slot_for(len(content))) for content in pickles]
        return self.resources.lay_out(frames, self.context.target)


class Contents(Protocol):
    """What one save stores."""

    @property
    def grouping(self) -> object:
        """Whatever decides which rank writes a replicated tensor."""

    def companions(self) -> dict[str, bytes | None]:
        """The files to commit with `.metadata`, with None for one that must not exist. On the first rank."""

    def sources(self, plan: Plan) -> list[torch.Tensor] | None:
        """One tensor per frame, or None if the plan does not fit."""

    def make_plan(self, planning: Planning) -> tuple[Plan, list[torch.Tensor] | None]:
        """Collective. Returns this save's sources too."""


def locate(ranks: list[tuple[list[WriteItem], list[Place]]]) -> list[tuple[MetadataIndex, object]]:
    """The `storage_data` for each rank's items and their places."""
    empty, locations = list[tuple[MetadataIndex, object]](), list[tuple[MetadataIndex, object]]()
    for rank, (items, places) in enumerate(ranks):
        names = {file: data_file_name(rank, file) for file in {file for file, _, _ in places}}
        for item, (file, offset, length) in zip(items, places, strict=True):
            # An empty shard may have a real one's offsets, and so its index. The last entry wins.
            is_empty = item.tensor_data and not all(item.tensor_data.chunk.sizes)
            (empty if is_empty else locations).append((item.index, storage_info(names[file], offset, length)))
    return empty + locations


def file_count(places: list[Place]) -> int:
    return max(1, len({file for file, _, _ in places}))
