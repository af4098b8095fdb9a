"""Cuts what a load wants of one file into reads of one block at most, whatever the items' sizes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..format.container import ALIGNMENT
from .large_tensor import LargeTensor
from .reader import Request

Item = Request | LargeTensor


class Slice(NamedTuple):
    """Bytes `start:stop` of a large tensor's container."""

    tensor: LargeTensor
    start: int
    stop: int


@dataclass(slots=True)
class Span:
    """One read, of bytes `start:stop` of a file."""

    first: Request  # which is named if the read fails
    start: int
    stop: int
    whole: list[Request] = field(default_factory=list)
    slices: list[Slice] = field(default_factory=list)

    @property
    def wanted_bytes(self) -> int:
        return sum([request.extent[2] for request in self.whole]) + sum(s.stop - s.start for s in self.slices)


def spans(items: Iterable[Item], max_bytes: int, max_gap: int) -> Iterator[Span]:
    """The items come in their file's order. The result follows from their extents and ranges alone."""
    span: Span | None = None
    for item in items:
        if isinstance(item, Request):
            _, offset, length, _ = item.extent
            if not (span and span.start <= offset <= span.stop + max_gap) or (
                offset + length > span.start + max_bytes
            ):
                if span:
                    yield span
                span = Span(item, offset, offset)
            span.whole.append(item)
            span.stop = max(span.stop, offset + length)
            continue
        offset = item.request.extent.offset
        for start, stop in item.ranges:
            while start < stop:
                last_start = span and min(span.stop + max_gap, span.start + max_bytes - ALIGNMENT)
                if not (span and last_start and span.start <= offset + start <= last_start):
                    if span:
                        yield span
                    span = Span(item.request, offset + start, offset + start)
                end = min(stop, (span.start + max_bytes - offset) // ALIGNMENT * ALIGNMENT)
                span.slices.append(Slice(item, start, end))
                span.stop, start = max(span.stop, offset + end), end
    if span:
        yield span
