"""One checkpoint's directory on another node."""

import contextlib
import errno
import queue

from ..format.wire import MAX_REASON_BYTES, REPLY, Frame, Verb
from .base import Storage, Target
from .files import naming
from .input_file import InputFile, reading
from .link import Address, Link

PEER_TARGET = Target("buffered", Storage.PEER)


class PeerDirectory:
    def __init__(self, address: Address, checkpoint: str, secret: bytes, timeout: float) -> None:
        self._address, self._checkpoint, self._secret, self._timeout = address, checkpoint, secret, timeout

    def path_of(self, name: str) -> str:
        return f"{self._address.host}:{self._checkpoint}/{name}"

    def child(self, name: str) -> "PeerDirectory":
        return PeerDirectory(self._address, f"{self._checkpoint}/{name}", self._secret, self._timeout)

    def create(self, name: str, size: int, target: Target = PEER_TARGET) -> "_Upload":
        with naming(self.path_of(name)):
            link = self.connect()
            link.send(self.frame(Verb.PUT, name, 0, size))
        return _Upload(link, self.path_of(name))

    def open(self, name: str) -> "_Download":
        return _Download(self, name)

    def remove(self, name: str) -> None:
        """The node drops a file that was cut off, and later the rest of a save that has failed."""

    def connect(self) -> Link:
        return Link.to(self._address, self._secret, self._timeout)

    def frame(self, verb: Verb, name: str, offset: int, length: int) -> bytes:
        return Frame(verb, f"{self._checkpoint}/{name}", offset, length).encode()


class _Upload:
    """Blocks must come in order."""

    def __init__(self, link: Link, path: str) -> None:
        self._link, self._path = link, path

    def write(self, content: bytes | memoryview, offset: int) -> None:
        with naming(self._path):
            self._link.send(content)

    def finish(self) -> None:
        with naming(self._path), contextlib.closing(self._link):
            _reply(self._link)

    def abandon(self) -> None:
        self._link.close()


class _Download(InputFile):
    """Each reading thread takes a link of its own."""

    def __init__(self, directory: PeerDirectory, name: str) -> None:
        self.path, self._directory, self._name, self._direct_fd = (
            directory.path_of(name),
            directory,
            name,
            None,
        )
        self._idle: queue.SimpleQueue[Link] = queue.SimpleQueue()
        self._fill(memoryview(bytearray()), 0, 0)

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()

    def stop_reading_ahead(self) -> None:
        """It never does."""

    def _fill(self, memory: memoryview, offset: int, done: int) -> None:
        with reading(self.path), contextlib.ExitStack() as on_failure:
            try:
                link = self._idle.get_nowait()
            except queue.Empty:
                link = self._directory.connect()
            on_failure.callback(link.close)
            link.send(self._directory.frame(Verb.GET, self._name, offset, len(memory)))
            self.size = _reply(link)
            link.fill(memory)
            on_failure.pop_all()
        self._idle.put(link)


def _reply(link: Link) -> int:
    worked, number = REPLY.unpack(link.receive(REPLY.size))
    if not worked:
        raise OSError(errno.EREMOTEIO, link.receive(min(number, MAX_REASON_BYTES)).decode(errors="replace"))
    return number
