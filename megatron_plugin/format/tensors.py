"""Which tensors can be copied as raw bytes, and how to address a run of a tensor's elements."""

import enum
import functools
import io
import math
from collections.abc import Iterator, Sequence

import torch

from ..util.notices import warn_once

Box = tuple[tuple[int, ...], tuple[int, ...]]  # offsets and sizes


class Kind(enum.Enum):
    PLAIN = enum.auto()
    # A wrapper subclass such as Transformer Engine's fp8 tensor: looks contiguous, but has no bytes.
    QUANTIZED = enum.auto()
    OPAQUE = enum.auto()


def kind_of(tensor: torch.Tensor) -> Kind:
    if tensor.layout != torch.strided or tensor.is_nested or not _copies(tensor.dtype):
        return Kind.OPAQUE
    return _kind_of_class(type(tensor))


@functools.cache
def _kind_of_class(cls: type[torch.Tensor]) -> Kind:
    if cls.dequantize is not torch.Tensor.dequantize:
        return Kind.QUANTIZED
    return Kind.PLAIN if cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ else Kind.OPAQUE


@functools.cache
def _copies(dtype: torch.dtype) -> bool:
    if str(dtype).startswith(("torch.qint", "torch.quint")):
        return False
    try:
        torch.empty(2, dtype=dtype, device="cpu").copy_(torch.empty(2, dtype=dtype, device="cpu"))
    except RuntimeError:
        return False
    return True


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """An ordinary tensor with the values of one that is not opaque."""
    if _kind_of_class(type(tensor)) is Kind.QUANTIZED:
        tensor = tensor.dequantize()
    return tensor if type(tensor) is torch.Tensor else tensor.detach().as_subclass(torch.Tensor)


def serialize(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def serialize_opaque(tensor: torch.Tensor, shape: Sequence[int]) -> bytes:
    what = f"{type(tensor).__name__} ({tensor.dtype}, {tensor.layout})"
    warn_once(f"tensors of type {what} can't be copied as bytes, and go through torch.save")
    tensor = tensor.detach()
    tensor = (tensor if tensor.shape == tuple(shape) else tensor.view(*shape)).cpu()
    # As stock: a view must not bring its whole storage along, and not every subclass can be cloned.
    is_whole = tensor.layout == torch.strided and tensor.untyped_storage().size() == tensor.nbytes
    return serialize(tensor if is_whole else tensor.clone())


def from_bytes(content: bytes | bytearray | memoryview) -> torch.Tensor:
    if not len(content):
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(content) if isinstance(content, bytes) else content, dtype=torch.uint8)


def boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[Box]:
    """The few boxes that, in order, hold the elements `start:stop` of `shape` in row-major order."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        rows = 0 if within else (stop - start) // row
        if rows:
            yield (index, *[0] * (len(shape) - 1)), (rows, *shape[1:])
            start += rows * row
        else:
            end = min(row, stop - index * row)
            for offsets, sizes in boxes(shape[1:], within, end):
                yield (index, *offsets), (1, *sizes)
            start = index * row + end


def overlap(first: Box, second: Box) -> Box | None:
    offsets = tuple(map(max, first[0], second[0]))
    ends = (min(a + m, b + n) for a, m, b, n in zip(*first, *second, strict=True))
    sizes = tuple(end - offset for offset, end in zip(offsets, ends, strict=True))
    return (offsets, sizes) if all(size > 0 for size in sizes) else None


def narrow(tensor: torch.Tensor, box: Box, origin: Sequence[int] | None = None) -> torch.Tensor:
    """The part of `tensor` in `box`, where the tensor's own first element lies at `origin`."""
    for axis, (offset, size) in enumerate(zip(*box, strict=True)):
        offset -= origin[axis] if origin else 0
        if offset or size != tensor.shape[axis]:
            tensor = tensor.narrow(axis, offset, size)
    return tensor
