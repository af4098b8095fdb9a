"""Python's file objects over a store, for the small files that frameworks open themselves."""

import errno
import io
import os
from typing import IO, Any

from ..errors import DamagedCheckpointError
from .base import Input, Store

_SMALL_BYTES, _READ_AHEAD_BYTES = 256 << 10, 8 << 20


def open_in(store: Store, name: str, mode: str = "r", encoding: str | None = None) -> IO[Any]:
    """Like `open`. What is written appears when the file is closed, unless an error has left its block."""
    file: Any
    if "r" in mode:
        try:
            is_whole = len(start := store.read(name, _SMALL_BYTES)) < _SMALL_BYTES
            file = (
                io.BytesIO(start)
                if is_whole
                else io.BufferedReader(_Reading(store.open(name)), _READ_AHEAD_BYTES)
            )
        except DamagedCheckpointError:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), store.path_of(name)) from None
        return file if "b" in mode else io.TextIOWrapper(file, encoding or "utf-8")
    file = _WritingBytes() if "b" in mode else _WritingText()
    file.deliver = lambda content: (store.append if "a" in mode else store.write)(name, content)
    return file


class _Reading(io.RawIOBase):
    def __init__(self, file: Input) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, memory: Any) -> int:
        count = max(0, min(len(memory), self._file.size - self._position))
        memory[:count] = self._file.read(self._position, count) if count else b""
        self._position += count
        return count

    def readall(self) -> bytes:
        return self.read(max(0, self._file.size - self._position)) or b""


class _Writing:
    deliver: Any
    getvalue: Any

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            self.deliver = None
        self.close()

    def close(self: Any) -> None:
        deliver, self.deliver = self.deliver, None
        if deliver:
            deliver(content.encode() if isinstance(content := self.getvalue(), str) else content)


class _WritingBytes(_Writing, io.BytesIO):
    pass


class _WritingText(_Writing, io.StringIO):
    pass
