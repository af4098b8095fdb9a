"""A checkpoint's file, open for reading. An I/O error is a `LoadError`, never damage."""

import contextlib
import ctypes
import errno
import mmap
import os
from collections.abc import Iterator

from ..errors import DamagedCheckpointError, LoadError, describe
from ..format.archive import Archive
from ..format.layout import PAGE, round_up
from . import descriptors, libc

_EDGE_BYTES = 8192
_SAMPLES = 64


class InputFile:
    def __init__(self, path: str, *, uncached: bool) -> None:
        """With `uncached`, blocks bypass the page cache, unless the file is mostly in it."""
        self.path = path
        self._fd = descriptors.open_unshared(path, os.O_RDONLY)
        self.size = os.fstat(self._fd).st_size
        self._direct_fd: int | None = None
        with contextlib.suppress(OSError, ValueError):
            if uncached and not self._mostly_cached():
                self._direct_fd = descriptors.open_unshared(path, os.O_RDONLY | os.O_DIRECT)
                self.stop_reading_ahead()

    def stop_reading_ahead(self) -> None:
        with contextlib.suppress(OSError):
            os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_RANDOM)

    def close(self) -> None:
        for fd in (self._fd, self._direct_fd):
            if fd is not None:
                descriptors.close(fd)

    def check_holds(self, offset: int, length: int) -> None:
        if offset + length > self.size:
            raise DamagedCheckpointError(
                f"the file is truncated: it has {self.size} of {offset + length} bytes"
            )

    def read(self, offset: int, count: int) -> memoryview:
        self.check_holds(offset, count)
        content = memoryview(bytearray(count))
        self._fill(content, offset, 0)
        return content

    def read_into(self, memory: memoryview, offset: int) -> None:
        self._fill(memory, offset, 0)

    def read_block(self, memory: memoryview, offset: int, count: int) -> memoryview:
        skip, done = offset % PAGE, 0
        if self._direct_fd is not None:
            with reading(self.path):
                try:
                    done = os.preadv(self._direct_fd, [memory[: round_up(skip + count)]], offset - skip)
                except OSError as error:
                    if error.errno != errno.EINVAL:
                        raise
        self._fill(memory[: skip + count], offset - skip, done)
        return memory[skip : skip + count]

    def archive(self, offset: int, length: int) -> Archive:
        """Parse a container of any size, mostly with two small reads."""
        self.check_holds(offset, length)
        edge = min(length, _EDGE_BYTES)
        head, tail = self.read(offset, edge), self.read(offset + length - edge, edge)

        def read(start: int, count: int) -> memoryview:
            if start + count <= edge:
                return head[start : start + count]
            if start >= length - edge:
                return tail[start - (length - edge) :][:count]
            return self.read(offset + start, count)

        return Archive(read, length)

    def _fill(self, memory: memoryview, offset: int, done: int) -> None:
        with reading(self.path):
            while done < len(memory):
                count = os.preadv(self._fd, [memory[done:]], offset + done)
                if not count:
                    raise DamagedCheckpointError(f"the file is truncated: it ends at byte {offset + done}")
                done += count

    def _mostly_cached(self) -> bool:
        # A mapping has a descriptor of its own, and holds the file too.
        with (
            descriptors.unlisted(self.path),
            mmap.mmap(self._fd, self.size, access=mmap.ACCESS_COPY) as mapping,
        ):
            with contextlib.suppress(OSError):
                mapping.madvise(mmap.MADV_DONTFORK)
            address, page = (
                ctypes.addressof(ctypes.c_char.from_buffer(mapping)),
                ctypes.create_string_buffer(1),
            )
            cached = 0
            for sample in range(_SAMPLES):
                failed = libc.mincore(address + self.size * sample // _SAMPLES // PAGE * PAGE, 1, page)
                cached += not failed and page.raw[0] & 1
        return cached > _SAMPLES // 2


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LoadError(f"cannot read {path}: {describe(error)}") from error
