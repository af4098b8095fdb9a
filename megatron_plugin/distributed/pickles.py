"""Sends pickled objects over NCCL in pieces of a fixed size.

Torch's object collectives pad every rank's pickle to the longest and hold them all on the GPU, and its
gather connects one rank to all others. Here the pickles form one stream, which passes through one buffer by
all-reduces. Those use the connections that training has anyway.
"""

import contextlib
import contextvars
import functools
import itertools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ..patching.arguments import by_name
from ..patching.patch import caller, patch

PIECE_BYTES = 4 << 20
# A script's own code may run inside a save, and meet ranks that are outside it.
_CHECKPOINTING = ("megatron_plugin.", "torch.distributed.checkpoint.", "megatron.core.dist_checkpointing.")

_is_on = contextvars.ContextVar("fast-ckpt pickles in pieces", default=False)


@contextlib.contextmanager
def in_pieces() -> Iterator[None]:
    """Applies to our object collectives, Megatron's and DCP's. All of their ranks must be in such a block."""
    if not _is_on.get() and dist.is_available() and dist.is_initialized() and dist.is_nccl_available():
        _attach()
        token = _is_on.set(True)
        try:
            yield
        finally:
            _is_on.reset(token)
    else:
        yield


def _device_of(group: Any) -> torch.device | None:
    """None where objects travel through the CPU's memory."""
    backends = dist.get_backend_config(group)
    if "cpu:" in backends or "cuda:nccl" not in backends:
        return None
    return torch.device("cuda", torch.cuda.current_device())


@functools.cache
def _attach() -> None:
    for replacement in (all_gather_object, gather_object, broadcast_object_list, scatter_object_list):
        patch(dist, replacement.__name__, functools.partial(_hook, replacement))


def _hook(replacement: Callable[..., None], original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _is_on.get() and caller().f_globals.get("__name__", "").startswith(_CHECKPOINTING):
        given = by_name(original, args, kwargs)
        group = given.pop("group", None)
        if dist.get_rank(group) >= 0 and not given.pop("device", None) and (device := _device_of(group)):
            return replacement(_Stream(group, device), **given)
    return original(*args, **kwargs)


class _Stream:
    def __init__(self, group: Any, device: torch.device) -> None:
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self._group, self._device = group, device

    def root(self, in_job: int | None, in_group: int | None) -> int:
        if in_group is not None:
            return in_group
        return dist.get_group_rank(self._group, in_job or 0) if self._group else in_job or 0

    def carry(self, count: int, given: dict[int, Any], wanted: range) -> list[Any]:
        """Each of `count` objects is given by one rank. This rank gives some neighbours, and wants some."""
        pickles = [pickle.dumps(value) for value in given.values()]
        lengths = torch.zeros(count, dtype=torch.int64, device="cpu")
        lengths[list(given)] = torch.tensor(list(map(len, pickles)), dtype=torch.int64, device="cpu")
        starts = [0, *itertools.accumulate(self._summed(lengths).tolist())]
        mine, mine_at = bytearray().join(pickles), starts[min(given, default=0)]
        kept, kept_at = bytearray(starts[wanted.stop] - starts[wanted.start]), starts[wanted.start]
        for at in range(0, starts[-1], PIECE_BYTES):
            piece = torch.zeros(min(PIECE_BYTES, starts[-1] - at), dtype=torch.uint8, device="cpu")
            _copy_overlap(piece.numpy().data, at, mine, mine_at)
            _copy_overlap(kept, kept_at, self._summed(piece).numpy().data, at)
        view = memoryview(kept)
        return [pickle.loads(view[starts[n] - kept_at : starts[n + 1] - kept_at]) for n in wanted]

    def _summed(self, numbers: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(carried := numbers.to(self._device), group=self._group)
        return carried.cpu()


def _copy_overlap(target: Any, target_at: int, source: Any, source_at: int) -> None:
    start, stop = max(target_at, source_at), min(target_at + len(target), source_at + len(source))
    if start < stop:
        target[start - target_at : stop - target_at] = memoryview(source)[
            start - source_at : stop - source_at
        ]


def all_gather_object(stream: _Stream, object_list: list[Any], obj: Any) -> None:
    object_list[:] = stream.carry(stream.size, {stream.rank: obj}, range(stream.size))


def gather_object(
    stream: _Stream,
    obj: Any,
    object_gather_list: Any = None,
    dst: int | None = None,
    group_dst: int | None = None,
) -> None:
    is_root = stream.rank == stream.root(dst, group_dst)
    gathered = stream.carry(stream.size, {stream.rank: obj}, range(stream.size if is_root else 0))
    if is_root:
        object_gather_list[:] = gathered


def broadcast_object_list(
    stream: _Stream, object_list: list[Any], src: int | None = None, group_src: int | None = None
) -> None:
    if stream.rank == stream.root(src, group_src):
        stream.carry(1, {0: object_list}, range(0))
    else:
        (object_list[:],) = stream.carry(1, {}, range(1))


def scatter_object_list(
    stream: _Stream,
    scatter_object_output_list: list[Any],
    scatter_object_input_list: Any = None,
    src: int | None = None,
    group_src: int | None = None,
) -> None:
    given = dict(enumerate(scatter_object_input_list)) if stream.rank == stream.root(src, group_src) else {}
    (scatter_object_output_list[0],) = stream.carry(stream.size, given, range(stream.rank, stream.rank + 1))
