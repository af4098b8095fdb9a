"""What this rank writes and where. All ranks plan together, and keep the plan while it fits."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from ..distributed.ranks import Ranks
from ..engine.resources import IoResources
from ..format import container, tensors
from ..format.layout import Layout
from ..stores.base import Target
from .files import SaveFiles, SaveSite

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
    metadata: Any = None  # the format's description of the checkpoint, at least on the first rank
    file_counts: Sequence[int] = ()  # of each rank, on the first rank

    def places(self) -> list[Place]:
        pairs = zip(self.layout.places, self.layout.frames, strict=True)
        return [(*place, frame.length) for place, frame in pairs]

    def sources(self, raw: list[torch.Tensor], pickles: list[bytes]) -> list[torch.Tensor] | None:
        """Return one tensor per frame, or None if a pickle has outgrown its slot."""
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
    """What one save stores, and in which format. It is all that `Checkpointer` knows of a format."""

    @property
    def grouping(self) -> object:
        """The format, and whatever decides which rank writes a replica. A kept plan must have the same."""

    def files(self, site: SaveSite) -> SaveFiles:
        """Return what names and commits this save's files. It must not hold on to any tensor."""

    def sources(self, plan: Plan) -> list[torch.Tensor] | None:
        """Return one tensor per frame, or None if the plan does not fit."""

    def make_plan(self, planning: Planning) -> tuple[Plan, list[torch.Tensor] | None]:
        """All ranks call this together. It returns this save's sources too."""


def file_count(places: list[Place]) -> int:
    return max(1, len({file for file, _, _ in places}))
