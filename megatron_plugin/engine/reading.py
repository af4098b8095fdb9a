"""What the parts of one rank's load share: its threads, its reader, and how it waits for them."""

import concurrent.futures
import contextlib
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from ..errors import LoadError
from ..format.container import MIN_SECTIONED_BYTES
from ..format.layout import PAGE
from ..stores import filesystems
from ..stores.base import Input, Storage, Store
from ..util.notices import warn_once
from .large_tensor import Form, known_form, read_form
from .reader import CheckedReader, Request
from .resources import IoResources
from .spans import Span
from .unpacker import Unpacker

T = TypeVar("T")


class Reading:
    def __init__(self, resources: IoResources, store: Store, *, shared: bool) -> None:
        storage = store.storage()
        self.larger = resources.with_larger_blocks if storage is Storage.OBJECT else None
        self.resources, self.store = self.larger or resources, store
        self.workers = self.resources.workers(storage)
        self.span_bytes = self.resources.block_size - 2 * PAGE
        no_crcs = f"{store.path} was written without CRCs, so its values can't be checked"
        self.reader = CheckedReader(store, lambda _: warn_once(no_crcs))
        self.unpacker = Unpacker(self.reader, self.resources.device.is_host)
        self.is_hung = False
        self.may_guess = True
        self.is_sparse = False  # whether other ranks read what lies between this one's reads
        self._direct = filesystems.prefers_direct(resources.config.backend, storage) and not shared
        self._forms: dict[object, Future[Form | None]] = {}

    def large_ones(self, requests: Sequence[Request]) -> list[Request]:
        """Those that are read in slices, as they fill more than a block or may have unwanted sections."""
        least = min(self.span_bytes, MIN_SECTIONED_BYTES)
        return [
            request
            for request in requests
            if (length := request.extent[2]) > least
            and (length > self.span_bytes or any(origin for _, origin in request.targets))
        ]

    def open(self, requests: Sequence[Request]) -> Input:
        """Open the file of these requests, and check that it holds them."""
        with self.reader.naming(requests[0]):
            file = self.store.open(requests[0].extent.file, uncached=self._direct)
        try:
            for request in requests:
                if request.extent.offset + request.extent.length > file.size:
                    with self.reader.naming(request):
                        file.check_holds(request.extent.offset, request.extent.length)
            if self.is_sparse:
                file.stop_reading_ahead()
        except BaseException:
            file.close()
            raise
        return file

    def read(self, file: Input, span: Span, memory: memoryview) -> memoryview:
        with self.reader.naming(span.first):
            return file.read_block(memory, span.start, span.stop - span.start)

    def form_of(self, request: Request, file: Input | None = None) -> Future[Form | None]:
        """Reading a form takes two requests, so items of one length and shape are taken to be alike."""
        if (form := known_form(request) if self.may_guess else None) or request.shape is None:
            (known := Future[Form | None]()).set_result(form)
            return known
        kind = (request.extent.length, request.shape, request.dtype, *{t.dtype for t, _ in request.targets})
        if not (self.may_guess and kind in self._forms and not self._forms[kind].cancelled()):
            self._forms[kind] = parsing = self.workers.submit(self._read_form, request, file)
            return parsing
        return self._forms[kind]

    def result(self, future: Future[T]) -> T:
        try:
            return future.result(self.resources.config.timeout)
        except TimeoutError:
            self._give_up()
            raise LoadError(f"no progress within the timeout reading {self.store.path}") from None

    def settle(self, futures: Iterable[Future[Any]]) -> None:
        """Cancel these tasks, or wait for them."""
        started = [future for future in futures if not future.cancel()]
        if not self.is_hung and concurrent.futures.wait(started, self.resources.config.timeout).not_done:
            self._give_up()

    def _give_up(self) -> None:
        self.is_hung = True
        self.resources.abandon()

    def _read_form(self, request: Request, file: Input | None) -> Form | None:
        if file:
            return read_form(self.reader, file, request)
        with contextlib.closing(self.open([request])) as file:
            return read_form(self.reader, file, request)
