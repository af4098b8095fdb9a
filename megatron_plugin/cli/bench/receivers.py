"""The other node, in a process of its own: a real `PeerServer`, and a bare TCP receiver to compare with."""

import json
import os
import secrets
import socket
import subprocess
import sys

from ...errors import FastCkptError
from ...stores import files
from ...stores.link import Address
from ...stores.peer import PeerDirectory
from ...stores.peer_server import PeerServer

_LOOPBACK = "127.0.0.1"
_BUFFER_BYTES = 1 << 20


class Receivers:
    """The process ends with its stdin, and so also when the benchmark is killed."""

    def __init__(self, root: str, timeout: float) -> None:
        self._secret, self._timeout = secrets.token_bytes(32), timeout
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self._peer_port = self._ask(root, self._secret.hex(), timeout)

    def peer(self, checkpoint: str) -> PeerDirectory:
        address = Address("peer", _LOOPBACK, self._peer_port)
        return PeerDirectory(address, checkpoint, self._secret, self._timeout)

    def expect_bare(self, path: str, size: int) -> tuple[str, int]:
        """Where to send one file. A byte comes back once it is durable."""
        return _LOOPBACK, self._ask(path, size)

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def _ask(self, *request: object) -> int:
        assert self._process.stdin and self._process.stdout
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (port := self._process.stdout.readline()):
            raise FastCkptError("the benchmark's receiver failed; its error is above")
        return int(port)


def _receive_bare(path: str, size: int, timeout: float) -> None:
    with socket.create_server((_LOOPBACK, 0)) as listener:
        listener.settimeout(timeout)
        print(listener.getsockname()[1], flush=True)
        connected, _ = listener.accept()
    with connected:
        # Written as the peer writes, with early writeback, so that only the transport differs.
        file, buffer, at = files.NewFile(path), memoryview(bytearray(_BUFFER_BYTES)), 0
        while at < size:
            if not (count := connected.recv_into(buffer[: size - at], 0, socket.MSG_WAITALL)):
                return file.abandon()
            file.write(buffer[:count], at)
            at += count
        file.finish()
        files.sync_directory(os.path.dirname(path))
        connected.sendall(b"\1")


def _serve() -> None:
    root, secret, timeout = json.loads(sys.stdin.readline())
    print(PeerServer(root, _LOOPBACK, bytes.fromhex(secret), timeout).port, flush=True)
    for line in sys.stdin:
        path, size = json.loads(line)
        _receive_bare(path, size, timeout)


if __name__ == "__main__":
    _serve()
