"""A checkpoint's file, open for reading. An I/O error is a `LoadError`, never damage."""

import contextlib
import ctypes
import errno
import mmap
import os
import stat
from collections.abc import Iterator

from ..errors import DamagedCheckpointError, LoadError, describe
from ..format.archive import Archive
from ..format.index import Index, check_name, parse_index
from ..format.layout import PAGE, round_up
from ..format.metadata import METADATA, check_trailer
from . import libc

_EDGE_BYTES = 8192
_SAMPLES = 64


class InputFile:
    def __init__(self, directory: str, name: str) -> None:
        self.size = file_size(directory, name)
        self.path = os.path.join(directory, name)
        self._direct_fd: int | None = None
        with self._reading():
            self._fd = os.open(self.path, os.O_RDONLY)

    def prefer_direct(self) -> None:
        """Bypass the page cache for blocks, unless the file is mostly in it."""
        with contextlib.suppress(OSError, ValueError):
            if not self._mostly_cached():
                self._direct_fd = os.open(self.path, os.O_RDONLY | os.O_DIRECT)
                os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_RANDOM)

    def close(self) -> None:
        for fd in (self._fd, self._direct_fd):
            if fd is not None:
                os.close(fd)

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

    def read_block(self, memory: memoryview, offset: int, count: int) -> memoryview:
        """Read into page-aligned `memory`, which needs two pages to spare."""
        skip, done = offset % PAGE, 0
        if self._direct_fd is not None:
            with self._reading():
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
        with self._reading():
            while done < len(memory):
                count = os.preadv(self._fd, [memory[done:]], offset + done)
                if not count:
                    raise DamagedCheckpointError(f"the file is truncated: it ends at byte {offset + done}")
                done += count

    def _mostly_cached(self) -> bool:
        with mmap.mmap(self._fd, self.size, access=mmap.ACCESS_COPY) as mapping:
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
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise LoadError(f"cannot read {self.path}: {describe(error)}") from error


def read_metadata_bytes(directory: str) -> bytes:
    path = os.path.join(directory, METADATA)
    file_size(directory, METADATA)
    try:
        with open(path, "rb") as file:
            content = file.read()
    except OSError as error:
        raise LoadError(f"cannot read {path}: {describe(error)}") from error
    check_trailer(content, path)
    return content


def file_size(directory: str, name: str) -> int:
    check_name(name)
    path = os.path.join(directory, name)
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedCheckpointError(f"{path} is missing") from None
    except OSError as error:
        raise LoadError(f"cannot read {path}: {describe(error)}") from error
    if not stat.S_ISREG(status.st_mode):
        raise DamagedCheckpointError(f"{path} is not a regular file")
    return status.st_size


def read_index(directory: str, *, untrusted: bool = False) -> Index:
    return parse_index(read_metadata_bytes(directory), os.path.join(directory, METADATA), untrusted=untrusted)
