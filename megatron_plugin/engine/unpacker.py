"""Checks the bytes that a load has got, from storage or from another rank, and hands out their items."""

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from ..errors import DamagedCheckpointError
from ..format.archive import Archive, RawTensor
from ..util.notices import warn_once
from .copies import Copies, Later, Views
from .large_tensor import LargeTensor
from .reader import CheckedReader, Request
from .spans import Span

# Readers that decode items this small at once spend their time handing the GIL to each other.
_SMALL_ITEM_BYTES = 256 << 10


class Unpacker:
    """Any number of threads may call `unpack` at once."""

    def __init__(self, reader: CheckedReader, is_host: Callable[[torch.Tensor], bool]) -> None:
        self.unconfirmed: list[Request] = []  # which must be read from storage again, without a guess
        self._reader, self._is_host = reader, is_host
        self._one_decoder = threading.Lock()

    def unpack(self, span: Span, block: memoryview, *, is_secondhand: bool = False) -> Later:
        """What a `deliver` gets may be a view of `block`, so that must last until the result has run.

        Wrong bytes that may have come through other ranks say nothing against the checkpoint.
        """
        copies, later = Copies(self._is_host), Later()
        are_small = len(block) < len(span.whole) * _SMALL_ITEM_BYTES
        try:
            with self._one_decoder if are_small else contextlib.nullcontext():
                self._unpack_whole(span, block, copies, later)
        except DamagedCheckpointError as error:
            if not is_secondhand:
                raise
            warn_once(f"reading again from storage, as the network may be why {error}", key="secondhand")
            copies, later = Copies(self._is_host), Later()
            self.unconfirmed.extend(span.whole)
        for tensor, start, stop in span.slices:
            at = tensor.request.extent.offset - span.start
            with self._reader.naming(tensor.request):
                tensor.take(start, block[at + start : at + stop], copies)
            later.append(functools.partial(self._conclude, tensor, stop - start))
        return copies.run() + later

    def _unpack_whole(self, span: Span, block: memoryview, copies: Copies, later: Later) -> None:
        views = Views(block)
        item: Any
        for request, item, parsed in self._reader.check_batch(span.whole, block, span.start):
            if type(parsed) is RawTensor:
                copies.add(request, item := views.tensor(parsed, request.extent.offset - span.start))
            elif isinstance(parsed, Archive) and request.shape is not None:
                with self._reader.naming(request):
                    item = parsed.load_unusual(request.shape)
                copies.add(request, item)
            if request.deliver:
                later.append(functools.partial(request.deliver, item))

    def _conclude(self, tensor: LargeTensor, nbytes: int) -> None:
        if not tensor.conclude(nbytes):
            self.unconfirmed.append(tensor.request)
