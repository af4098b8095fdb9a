"""A TCP connection between two ranks of one job, each of which has proved that it knows the job's secret.

Plain blocking sockets: one timeout closes all of gloo's links, and NCCL would share training's streams.
"""

import errno
import hmac
import os
import secrets
import socket
import struct
from typing import NamedTuple

_NONCE_BYTES = _PROOF_BYTES = 32


class Address(NamedTuple):
    host: str  # for messages
    ip: str
    port: int


class Link:
    def __init__(self, connected: socket.socket, timeout: float) -> None:
        self.socket = connected
        connected.setblocking(True)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.limit_waits(timeout)

    @classmethod
    def to(cls, address: Address, secret: bytes, timeout: float) -> "Link":
        link = cls(socket.create_connection((address.ip, address.port), timeout), timeout)
        try:
            link.prove(secret, b"client", b"server")
        except BaseException:
            link.close()
            raise
        return link

    def limit_waits(self, seconds: float) -> None:
        """In the kernel, so that one call can move a whole block without the GIL."""
        limit = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self.socket.setsockopt(socket.SOL_SOCKET, option, limit)

    def prove(self, secret: bytes, own_role: bytes, other_role: bytes) -> None:
        self.send(nonce := secrets.token_bytes(_NONCE_BYTES))
        theirs = self.receive(_NONCE_BYTES)
        self.send(hmac.digest(secret, own_role + theirs + nonce, "sha256"))
        expected = hmac.digest(secret, other_role + nonce + theirs, "sha256")
        if not hmac.compare_digest(self.receive(_PROOF_BYTES), expected):
            raise PermissionError(errno.EACCES, "the other end does not know this job's secret")

    def send(self, content: bytes | memoryview) -> None:
        try:
            self.socket.sendall(content)
        except BlockingIOError:
            raise _silence() from None

    def receive(self, count: int) -> bytes:
        self.fill(memoryview(content := bytearray(count)))
        return bytes(content)

    def fill(self, memory: memoryview) -> None:
        while len(memory):
            try:
                count = self.socket.recv_into(memory, 0, socket.MSG_WAITALL)
            except BlockingIOError:
                raise _silence() from None
            if not count:
                raise ConnectionResetError(errno.ECONNRESET, os.strerror(errno.ECONNRESET))
            memory = memory[count:]

    def close(self) -> None:
        self.socket.close()


def _silence() -> OSError:
    return TimeoutError(errno.ETIMEDOUT, "the other node does not answer")
