"""A stored tensor that is larger than a block, and so is checked and copied in slices."""

import itertools
import math
import operator
import struct
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ..format import tensors
from ..format.archive import RawTensor, Record, RunningCrc, descriptor_start
from ..format.container import Sections, contiguous_strides, tensor_frame
from ..format.layout import PAGE, cut_at_multiples
from ..stores.base import Input
from .copies import Copies, as_tensor
from .reader import CheckedReader, Request

Range = tuple[int, int]  # from the start of a container


class Form(NamedTuple):
    """What a container holds and where. Unless it was read from that very container, it is a guess."""

    raw: RawTensor
    head: bytes  # all that comes before the values, or nothing if that can't confirm a guess
    read_from: Request | None = None
    has_crc: bool = True
    sections: Sections | None = None


def known_form(request: Request) -> Form | None:
    """Our writer's containers follow from dtype and shape, so one with such a length is taken for ours."""
    if request.shape is None or request.dtype is None:
        return None
    for with_sections in (True, False):
        frame = tensor_frame(request.dtype, request.shape, with_sections)
        if frame.length == request.extent.length:
            raw = RawTensor(request.dtype, request.shape, Record(len(frame.head), frame.nbytes, 0))
            return Form(raw, frame.head, sections=frame.sections)
    return None


def read_form(reader: CheckedReader, file: Input, request: Request) -> Form | None:
    """None for an item that must be read whole."""
    with reader.naming(request):
        archive, raw = reader.parse_edges(file, request)
    if not (raw and raw.data.nbytes) or raw.data.offset % raw.dtype.itemsize:
        return None
    can_confirm = archive.has_crcs and raw.data.offset <= PAGE
    return Form(raw, archive.start(raw.data.offset) if can_confirm else b"", request, archive.has_crcs)


class LargeTensor:
    """Read its `ranges`, and give them to `take` in slices, on any threads and in any order.

    A slice must end where its range does, or on a multiple of the alignment.
    """

    def __init__(self, request: Request, form: Form) -> None:
        self.request, self._form = request, form
        dtype, shape, (offset, nbytes, _) = form.raw
        wanted = _wanted_sections(request, form)
        self.is_partial = wanted is not None
        self._step = form.sections.nbytes if form.sections and self.is_partial else nbytes
        runs = [
            (n * self._step, min(nbytes, (n + 1) * self._step)) for n in ([0] if wanted is None else wanted)
        ]
        self._is_guess = form.read_from is not request
        saved = form.raw.data.crc if form.has_crc and not self._is_guess else None
        self._crcs = {start: RunningCrc(stop - start, saved) for start, stop in runs}
        values = [(offset + start, offset + stop) for start, stop in runs]
        self.ranges = _merged([(0, offset), *values, (offset + nbytes, request.extent.length)])
        self._left = sum(stop - start for start, stop in self.ranges)
        self._head = bytearray(len(form.head))
        self._tail = bytearray(min(PAGE, request.extent.length - offset - nbytes))
        self._whole = torch.empty(shape, dtype=dtype, device="cpu") if request.deliver else None
        targets = request.targets if self._whole is None else [*request.targets, (self._whole, None)]
        self._copied = Request(request.key, request.extent, shape, targets)
        # The usual case needs no boxes, each of whose calls would cost a reader the GIL.
        same = all(not origin and t.shape == shape and t.is_contiguous() for t, origin in targets)
        self._flat = [target.view(-1) for target, _ in targets] if same else None

    def take(self, start: int, content: memoryview, copies: Copies) -> None:
        offset, nbytes, _ = self._form.raw.data
        _fill(self._head, 0, content, start)
        _fill(self._tail, offset + nbytes, content, start)
        start -= offset
        first, last = max(0, start), min(nbytes, start + len(content))
        if first < last:
            for a, b in cut_at_multiples(first, last, self._step):
                self._crcs[a - a % self._step].add(a % self._step, content[a - start : b - start])
            self._copy(first, content[first - start : last - start], copies)

    def conclude(self, nbytes: int) -> bool:
        """Call it on the calling thread for each slice. False means that the guess was wrong, or damage."""
        self._left -= nbytes
        if self._left:
            return True
        if self._is_guess and not self._is_confirmed():
            return False
        whole, self._whole, self._flat, self._copied = self._whole, None, None, self.request
        if self.request.deliver:
            self.request.deliver(whole)
        return True

    def _is_confirmed(self) -> bool:
        sections = self._form.sections
        if self._head != self._form.head:
            return False
        if not (sections and self.is_partial):
            return self._tail.startswith(descriptor_start(self._crcs[0].value))
        return all(
            struct.unpack_from("<I", self._tail, sections.at + 4 * (start // self._step)) == (crc.value,)
            for start, crc in self._crcs.items()
        )

    def _copy(self, start: int, content: memoryview, copies: Copies) -> None:
        dtype, shape, _ = self._form.raw
        values, first = as_tensor(content, dtype), start // dtype.itemsize
        if self._flat is not None:
            for target in self._flat:
                copies.pair(target[first : first + len(values)], values)
            return
        boxes = list(tensors.boxes(shape, first, first + len(values)))
        for run, box in zip(values.split([math.prod(sizes) for _, sizes in boxes]), boxes, strict=True):
            copies.add(self._copied, run.view(box[1]), box)


def _fill(edge: bytearray, edge_start: int, content: memoryview, start: int) -> None:
    first, last = max(edge_start, start), min(edge_start + len(edge), start + len(content))
    if first < last:
        edge[first - edge_start : last - edge_start] = content[first - start : last - start]


def _wanted_sections(request: Request, form: Form) -> list[int] | None:
    """None if all of the tensor must be read."""
    if not (form.sections and request.targets) or request.deliver:
        return None
    (dtype, shape, data), step, wanted = form.raw, form.sections.nbytes, set[int]()
    for target, origin in request.targets:
        if origin is None:
            return None
        if box := tensors.overlap(((0,) * len(shape), shape), (origin, tuple(target.shape))):
            for first, last in _runs(shape, box, step // dtype.itemsize):
                wanted.update(range(first * dtype.itemsize // step, last * dtype.itemsize // step + 1))
    return sorted(wanted) if len(wanted) * step < data.nbytes else None


def _runs(shape: tuple[int, ...], box: tensors.Box, shortest: int) -> Iterator[tuple[int, int]]:
    """The first and last elements of runs that hold the box. Their starts are at least `shortest` apart."""
    strides, (corner, sizes) = contiguous_strides(shape), box
    outer = sum(stride >= shortest for stride in strides)
    first = sum(map(operator.mul, corner, strides))
    reach = sum((size - 1) * stride for size, stride in zip(sizes[outer:], strides[outer:], strict=True))
    for index in itertools.product(*map(range, sizes[:outer])):
        start = first + sum(map(operator.mul, index, strides))
        yield start, start + reach


def _merged(ranges: list[Range]) -> tuple[Range, ...]:
    merged = ranges[:1]
    for start, stop in ranges[1:]:
        if start == merged[-1][1]:
            merged[-1] = (merged[-1][0], stop)
        else:
            merged.append((start, stop))
    return tuple(merged)
