"""An HTTP relay on 127.0.0.1 that holds each request back. Bodies stay in the kernel, to spare the CPUs."""

import contextlib
import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable

METHODS = (b"GET ", b"PUT ", b"POST", b"HEAD", b"DELE")
PIPE_BYTES = 1 << 20


def serve(
    listener: socket.socket, port: int, delay_s: float, is_on: Callable[[], bool] = lambda: True
) -> None:
    def delay() -> float:
        return delay_s if is_on() else 0.0

    while True:
        threading.Thread(target=relay, args=(listener.accept()[0], port, delay), daemon=True).start()


def relay(client: socket.socket, port: int, delay: Callable[[], float]) -> None:
    with client, socket.create_connection(("127.0.0.1", port)) as server:
        for end in (client, server):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        answered = threading.Event()
        answered.set()
        replies = threading.Thread(target=pump, args=(server, client, answered, None), daemon=True)
        replies.start()
        pump(client, server, answered, delay)
        replies.join()


def pump(
    source: socket.socket, target: socket.socket, answered: threading.Event, delay: Callable[[], float] | None
) -> None:
    """A request starts with the first bytes after a reply, unless they are the body after `100 Continue`."""
    out, into = os.pipe()
    with contextlib.suppress(OSError):
        fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    with contextlib.suppress(OSError):
        while start := source.recv(4, socket.MSG_PEEK):
            if delay is None:
                answered.set()
            elif answered.is_set():
                answered.clear()
                time.sleep(delay() if start in METHODS else 0)
            held = os.splice(source.fileno(), into, PIPE_BYTES)
            while held:
                held -= os.splice(out, target.fileno(), held)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)
    os.close(out)
    os.close(into)
