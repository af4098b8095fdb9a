"""The checked reader of a single file: it reads all of it into memory, which then becomes the tensors."""

import bisect
import contextlib
import mmap
import weakref
from typing import Any

import torch

from ..errors import DamagedCheckpointError
from ..format import safetensors
from ..format.archive import RunningCrc, in_memory
from ..format.layout import PAGE, round_up
from ..integrity.block_threads import BLOCK_BYTES, BlockThreads
from ..patching.rebind import Overlay, rebound
from ..stores.base import Input, Store

# A smaller storage is copied, so that a counter which outlives the load keeps no other memory alive.
_SMALLEST_VIEW_BYTES = 256 << 10


class FileImage:
    """Making it reads and checks the file. It can be loaded once.

    `crc` is the whole file's, from a manifest. Without one, a zip is compared with its own CRCs.
    """

    def __init__(self, store: Store, name: str, crc: int | None) -> None:
        self.path, self._viewed = store.path_of(name), list[tuple[int, int]]()
        try:
            with (
                BlockThreads(store, timeout=store.timeout) as threads,
                threads.files(store).use(name) as file,
            ):
                self.size, self._sums = file.size, _sums(file, name, crc)
                self._starts = [offset for offset, _ in self._sums]
                self._memory = mmap.mmap(-1, round_up(file.size + 1), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
                with contextlib.suppress(OSError):
                    self._memory.madvise(mmap.MADV_HUGEPAGE)
                list(threads.map(lambda start, _: self._read(file, start), range(0, file.size, BLOCK_BYTES)))
        except DamagedCheckpointError as error:
            raise DamagedCheckpointError(f"{self.path}: {error}") from error
        self.has_checksum = bool(self._sums)

    def torch_load(self, *args: Any, **options: Any) -> Any:
        """Like `torch.load(path, ...)`. Torch's own code unpickles it, around these storages."""
        records = in_memory(memoryview(self._memory)[: self.size]).records
        open_zip = torch.load.__globals__.get("_open_zipfile_reader")
        if options.get("mmap") or not open_zip:  # It is checked all the same.
            return torch.load(self.path, *args, **options)

        @contextlib.contextmanager
        def open_image(file: Any) -> Any:
            def storage(name: str, nbytes: int, kind: Any) -> torch.Tensor:
                if name not in records or records[name].nbytes != nbytes or kind is not torch.UntypedStorage:
                    return reader.get_storage_from_record(name, nbytes, kind)
                return self._bytes(records[name].offset, nbytes)

            with open_zip(file) as reader:
                yield Overlay(reader, get_storage_from_record=storage)

        try:
            return rebound(torch.load, _open_zipfile_reader=open_image)(self.path, *args, **options)
        finally:
            self._free_the_rest()

    def safetensors(self) -> dict[str, torch.Tensor] | None:
        """Return what the library's `load_file` does for the CPU, or None if only it knows a dtype."""
        stored = safetensors.read_header(lambda at, count: self._memory[at : at + count], self.size)
        state = {}
        for name, (dtype, shape, offset, nbytes) in sorted(stored.items()):
            if not dtype:
                return None
            content = self._bytes(offset, nbytes)
            aligned = content.clone() if content.data_ptr() % dtype.itemsize else content
            state[name] = aligned.view(dtype).view(shape) if nbytes else torch.empty(shape, dtype=dtype)
        self._free_the_rest()
        return state

    def _read(self, file: Input, start: int) -> None:
        stop, memory = min(start + BLOCK_BYTES, self.size), memoryview(self._memory)
        file.read_block(memory[start:], start, stop - start)
        first = max(0, bisect.bisect(self._starts, start) - 1)
        for offset, crc in self._sums[first : bisect.bisect_left(self._starts, stop)]:
            if (begin := max(start, offset)) < (end := min(stop, offset + crc.nbytes)):
                crc.add(begin - offset, memory[begin:end])

    def _bytes(self, offset: int, nbytes: int) -> torch.Tensor:
        if not nbytes:
            return torch.empty(0, dtype=torch.uint8, device="cpu")
        view = memoryview(self._memory)[offset : offset + nbytes]
        if nbytes < _SMALLEST_VIEW_BYTES:
            return torch.frombuffer(view, dtype=torch.uint8).clone()
        self._viewed.append((offset, offset + nbytes))
        weakref.finalize(view, _free, self._memory, offset, offset + nbytes).atexit = False
        return torch.frombuffer(view, dtype=torch.uint8)

    def _free_the_rest(self) -> None:
        position = 0
        for start, stop in [*sorted(self._viewed), (len(self._memory), 0)]:
            _free(self._memory, position, start)
            position = stop


def _sums(file: Input, name: str, crc: int | None) -> list[tuple[int, RunningCrc]]:
    """Each range that has a CRC, by its offset."""
    if crc is not None:
        return [(0, RunningCrc(file.size, crc))]
    if name.endswith(safetensors.SUFFIX):
        safetensors.read_header(file.read, file.size)
        return []
    archive = file.archive(0, file.size)
    members = sorted(archive.records, key=archive.records.__getitem__) if archive.has_crcs else []
    return [(archive.records[member].offset, archive.running_crc(member)) for member in members]


def _free(memory: mmap.mmap, start: int, stop: int) -> None:
    """Give back the pages that lie wholly in the range."""
    if (nbytes := stop // PAGE * PAGE - round_up(start)) > 0:
        memory.madvise(mmap.MADV_DONTNEED, round_up(start), nbytes)
