"""Copies the values that a load has read into their targets."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..format import tensors
from ..format.archive import RawTensor
from ..format.container import contiguous_strides
from ..util.torch_private import copy_all
from .reader import Request

Later = list[Callable[[], Any]]  # what a reader leaves for the calling thread


class Copies:
    """Copies to CPU tensors happen on the reader. The others are CUDA calls, and so the caller's."""

    def __init__(self, is_host: Callable[[torch.Tensor], bool]) -> None:
        self._is_host = is_host
        self._host: tuple[list[torch.Tensor], list[torch.Tensor]] = ([], [])
        self._device: tuple[list[torch.Tensor], list[torch.Tensor]] = ([], [])

    def add(self, request: Request, source: torch.Tensor, box: tensors.Box | None = None) -> None:
        """`source` is the part of the item in `box`, or all of it."""
        for target, origin in request.targets:
            part = source
            if box or origin:
                corner = (0,) * source.dim()
                held = box or (corner, source.shape)
                shared = tensors.overlap(held, (origin or corner, target.shape))
                if not shared:
                    continue
                target, part = tensors.narrow(target, shared, origin), tensors.narrow(source, shared, held[0])
            self.pair(target, part)

    def pair(self, target: torch.Tensor, source: torch.Tensor) -> None:
        targets, sources = self._host if self._is_host(target) else self._device
        targets.append(target)
        sources.append(source)

    def run(self) -> Later:
        if self._host[0]:
            copy_all(*self._host)
        return [functools.partial(copy_all, *self._device)] if self._device[0] else []


class Views:
    """Makes tensors of the containers in one block, with one call of torch for each."""

    def __init__(self, block: memoryview) -> None:
        self._block = block
        self._typed: dict[tuple[torch.dtype, int], torch.Tensor] = {}

    def tensor(self, raw: RawTensor, at: int) -> torch.Tensor:
        dtype, shape, (offset, nbytes, _) = raw
        if dtype.is_complex or not nbytes:
            return as_tensor(self._block[at + offset : at + offset + nbytes], dtype).view(shape)
        first, skew = divmod(at + offset, size := dtype.itemsize)  # stock's containers start at any byte
        if (typed := self._typed.get((dtype, skew))) is None:
            count = (len(self._block) - skew) // size
            typed = self._typed[dtype, skew] = torch.frombuffer(
                self._block, dtype=dtype, count=count, offset=skew
            )
        return typed.as_strided(shape, contiguous_strides(shape), first)


def as_tensor(content: memoryview, dtype: torch.dtype) -> torch.Tensor:
    if not len(content):
        return torch.empty(0, dtype=dtype, device="cpu")
    # Stock's containers start at any byte, and complex kernels may assume alignment.
    return torch.frombuffer(bytearray(content) if dtype.is_complex else content, dtype=dtype)
