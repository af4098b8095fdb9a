"""Finds tensors that may share memory, from their addresses and strides."""

import bisect
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch


class _Footprint(NamedTuple):
    """Runs of `run` bytes from `start` on. Each of `repeats` is a stride in bytes and a count."""

    start: int
    run: int
    repeats: tuple[tuple[int, int], ...]
    number: int

    @property
    def end(self) -> int:
        return self.start + self.run + sum(stride * (count - 1) for stride, count in self.repeats)


def overlapping(tensors: Sequence[torch.Tensor]) -> list[list[int]]:
    """Groups of positions in `tensors`. A tensor shares no memory with any outside its group."""
    # A load may have many thousands of tensors, so the usual case is ruled out with little Python code.
    starts = list(map(torch.Tensor.data_ptr, tensors))
    ends = [
        start + tensor.nbytes if tensor.is_contiguous() else _footprint(tensor, 0).end
        for start, tensor in zip(starts, tensors, strict=True)
    ]
    if all(map(operator.le, sorted(ends), sorted(starts)[1:])):
        return []
    footprints = [_footprint(tensor, number) for number, tensor in enumerate(tensors) if tensor.numel()]
    return [sorted(footprint.number for footprint in group) for group in _groups(footprints)]


def turns(tensors: Sequence[torch.Tensor]) -> Iterator[int]:
    """A number for each tensor, which is higher than that of every earlier tensor that it overlaps."""
    turn, taken = 0, list[tuple[int, int]]()
    for tensor in tensors:
        footprint = _footprint(tensor, 0)
        at = bisect.bisect(taken, (footprint.end,))
        if at and taken[at - 1][1] > footprint.start:
            turn, taken, at = turn + 1, [], 0
        taken.insert(at, (footprint.start, footprint.end))
        yield turn


def _footprint(tensor: torch.Tensor, number: int) -> _Footprint:
    if tensor.is_contiguous():
        return _Footprint(tensor.data_ptr(), tensor.nbytes, (), number)
    run = size = tensor.element_size()
    repeats = []
    for stride, count in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if stride * size == run:
            run *= count
        elif stride and count > 1:
            repeats.append((stride * size, count))
    return _Footprint(tensor.data_ptr(), run, tuple(repeats), number)


def _groups(footprints: list[_Footprint]) -> Iterator[list[_Footprint]]:
    """Columns of one matrix interleave without overlapping, so they are compared within a row."""
    for group in _interleaved(footprints):
        row = max((stride for footprint in group for stride, _ in footprint.repeats), default=0)
        within_row = [_within_row(footprint, group[0].start, row) for footprint in group] if row else []
        if within_row and all(footprint.end <= row for footprint in within_row):
            yield from _groups(within_row)
        else:
            yield group


def _within_row(footprint: _Footprint, origin: int, row: int) -> _Footprint:
    repeats = tuple(repeat for repeat in footprint.repeats if repeat[0] != row)
    return footprint._replace(start=(footprint.start - origin) % row, repeats=repeats)


def _interleaved(footprints: list[_Footprint]) -> list[list[_Footprint]]:
    """The groups of two or more in which each starts before an earlier one has ended."""
    groups, end = list[list[_Footprint]](), 0
    for footprint in sorted(footprints):
        if footprint.start >= end:
            groups.append([])
        groups[-1].append(footprint)
        end = max(end, footprint.end)
    return [group for group in groups if len(group) > 1]
