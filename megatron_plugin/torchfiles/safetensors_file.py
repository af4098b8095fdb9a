"""A safetensors file as contents for the save driver. It has the bytes that the library would write."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..format import safetensors, tensors
from ..format.container import Frame
from ..format.layout import FileEnding, Layout, lay_out_gapless
from ..saving.plan import Plan, Planning
from .contents import FileContents
from .one_file import Ending


class SafetensorsContents(FileContents):
    """The header is the first frame, and each tensor that has any bytes is another."""

    grouping = "safetensors"

    def __init__(self, state: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None) -> None:
        names = sorted(state, key=lambda name: safetensors.place_in_file(name, state[name].dtype))
        header = safetensors.header(
            ((name, state[name].dtype, state[name].shape) for name in names), metadata
        )
        sources = [tensors.from_bytes(header), *(state[name] for name in names if state[name].numel())]
        super().__init__(sources, [(source.dtype, source.shape) for source in sources])

    @staticmethod
    def fits(state: Any, metadata: Any) -> bool:
        """False for what the library refuses or treats specially, which is then left to it."""
        texts = [*metadata, *metadata.values()] if isinstance(metadata, dict) else []
        if not isinstance(state, dict) or not (metadata is None or isinstance(metadata, dict)):
            return False
        if not all(type(text) is str for text in (*state, *texts)) or safetensors.RESERVED_KEY in state:
            return False
        return all(map(_is_plain, state.values())) and not _any_overlap(list(state.values()))

    def make_plan(self, planning: Planning) -> tuple[Plan, list[torch.Tensor] | None]:
        frames = [Frame(b"", source.nbytes, b"", (), source.nbytes) for source in self._sources]
        layout = lay_out_gapless(frames, planning.resources.block_size)
        return Plan(self._signature, planning.context, [], [], layout), self._sources

    def _ending(self) -> Ending:
        return _after_the_last_tensor


def _after_the_last_tensor(layout: Layout, crcs: Sequence[int]) -> FileEnding:
    return FileEnding(layout.places[-1][1] + layout.frames[-1].nbytes)


def _is_plain(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.dtype in safetensors.CODES
        and tensors.kind_of(value) is tensors.Kind.PLAIN
        and not value.is_meta
        and value.is_contiguous()
    )


def _any_overlap(values: list[torch.Tensor]) -> bool:
    spans = sorted((value.get_device(), value.data_ptr(), value.nbytes) for value in values if value.numel())
    return any(a[0] == b[0] and a[1] + a[2] > b[1] for a, b in itertools.pairwise(spans))
