"""Reads a checkpoint's tensors in the dtypes that an export gives them."""

from collections.abc import Sequence

import torch

from ...integrity.block_threads import BLOCK_BYTES
from ...integrity.file_values import SavedTensor, TensorReader
from ...integrity.values import NamedTensor, Span


class ExportedTensor(NamedTensor):
    """The tensor `saved`, with the name and the dtype that it has in the export."""

    def __init__(self, key: str, dtype: torch.dtype, saved: SavedTensor) -> None:
        super().__init__(key, dtype, saved.shape)
        self.saved = saved


class CastingReader:
    def __init__(self, reader: TensorReader) -> None:
        self.overflowed = set[str]()  # It has the keys in which a finite value became infinite.
        self._reader = reader

    def fill(
        self,
        target: memoryview,
        spans: Sequence[Span[ExportedTensor]],
        uncast: memoryview,
        memory: memoryview,
    ) -> None:
        """The spans have one block's bytes at most. `uncast` and `memory` are blocks to work in."""
        as_saved = [
            Span(t.saved, start, stop, at) for t, start, stop, at in spans if t.dtype == t.saved.dtype
        ]
        self._reader.fill(target, as_saved, memory)
        for span in spans:
            if span.tensor.dtype != span.tensor.saved.dtype:
                self._cast(span, target, uncast, memory)

    def _cast(
        self, span: Span[ExportedTensor], target: memoryview, uncast: memoryview, memory: memoryview
    ) -> None:
        saved = span.tensor.saved
        step = BLOCK_BYTES // saved.dtype.itemsize
        starts = range(span.start, span.stop, step)
        for start, cast in zip(starts, span.values(target).split(step), strict=True):
            piece = Span(saved, start, start + len(cast), 0)
            self._reader.fill(uncast, [piece], memory)
            infinite = cast.copy_(values := piece.values(uncast)).isinf()
            if infinite.any() and values.double()[infinite].isfinite().any():
                self.overflowed.add(span.tensor.key)
