"""Takes and serves the copies in this node's directory, for the ranks of this job alone."""

import contextlib
import errno
import os
import socket
import threading
from collections.abc import Callable

from ..errors import describe
from ..format.wire import HEADER, MAX_REASON_BYTES, REPLY, Frame, Verb, name_length, parse_frame
from . import files
from .link import Link

_BUFFER_BYTES = 1 << 20
_PROOF_S = 5.0


class PeerServer:
    def __init__(self, root: str, ip: str, secret: bytes, timeout: float) -> None:
        self._root, self._secret, self._timeout = root, secret, timeout
        family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        self._listener = socket.create_server((ip, 0), family=family, backlog=1024)
        self.port: int = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, name="fast-ckpt-peer", daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while True:
            try:
                connected, _ = self._listener.accept()
            except OSError as error:
                if error.errno in (errno.EINVAL, errno.EBADF):  # closed
                    return
                threading.Event().wait(0.1)  # such as out of descriptors
                continue
            threading.Thread(
                target=self._serve, args=(connected,), name="fast-ckpt-peer", daemon=True
            ).start()

    def _serve(self, connected: socket.socket) -> None:
        """Whatever goes wrong ends this connection, and nothing else."""
        with connected, contextlib.suppress(OSError, ValueError):
            link = Link(connected, _PROOF_S)
            link.prove(self._secret, b"server", b"client")
            link.limit_waits(self._timeout)
            while True:
                header = link.receive(HEADER.size)
                frame = parse_frame(header, link.receive(name_length(header)))
                path = os.path.join(self._root, frame.name)
                _take(link, frame, path) if frame.verb is Verb.PUT else _give(link, frame, path)


def make_private(checkpoint: str) -> None:
    """Make a checkpoint's directory, and its parent if a cleaner has removed that, for this user alone."""
    for path in (os.path.dirname(checkpoint), checkpoint):
        os.makedirs(path, 0o700, exist_ok=True)


def receive_file(path: str, size: int, fill: Callable[[memoryview, int], object]) -> OSError | None:
    """Private, durable, and named only once whole. Storage's error is returned, and `fill`'s raised."""
    temporary, buffer = files.temporary_name(path), memoryview(bytearray(min(size, _BUFFER_BYTES)))
    file: files.NewFile | None = None
    failure: OSError | None = None

    def store(step: Callable[..., object], *arguments: object) -> None:
        nonlocal failure
        try:
            failure or step(*arguments)
        except OSError as error:  # the rest is still taken, or the sender would never hear why
            failure = error

    def create() -> None:
        nonlocal file
        make_private(os.path.dirname(path))
        file = files.NewFile(temporary, mode=0o600)

    try:
        store(create)
        for offset in range(0, size, _BUFFER_BYTES):
            fill(block := buffer[: size - offset], offset)
            if file:
                store(file.write, block, offset)
        if file:
            store(file.finish)
        store(os.replace, temporary, path)
        store(files.sync_directory, os.path.dirname(path))
    finally:
        if file:
            file.abandon()
        files.remove(temporary)
    return failure


def _take(link: Link, frame: Frame, path: str) -> None:
    failure = receive_file(path, frame.length, lambda block, _: link.fill(block))
    link.send(_refusal(failure) if failure else REPLY.pack(True, frame.length))


def _give(link: Link, frame: Frame, path: str) -> None:
    try:
        file = open(path, "rb")  # noqa: SIM115
    except OSError as error:
        return link.send(_refusal(error))
    with file:
        if frame.offset + frame.length > (size := os.fstat(file.fileno()).st_size):
            return link.send(_refusal(OSError(errno.ERANGE, "the file is shorter", path)))
        link.send(REPLY.pack(True, size))
        at, end = frame.offset, frame.offset + frame.length
        while at < end:
            if not (sent := os.sendfile(link.socket.fileno(), file.fileno(), at, end - at)):
                raise ValueError("the file has shrunk")
            at += sent


def _refusal(error: OSError) -> bytes:
    reason = describe(error).encode(errors="replace")[:MAX_REASON_BYTES]
    return REPLY.pack(False, len(reason)) + reason
