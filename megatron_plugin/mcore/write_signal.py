"""Lets the worker process of a stock async queue wait for our threads. It imports little, for that worker."""

import contextlib
import os
import time

_LOOK_AGAIN_S = 0.01


class WriteSignal:
    """An open pipe that any process of this user can see, and that goes if this one dies."""

    def __init__(self) -> None:
        kept, other_end = os.pipe()
        os.close(other_end)
        self._open, self.path = [kept], f"/proc/{os.getpid()}/fd/{kept}"
        self.name = f"pipe:[{os.fstat(kept).st_ino}]"  # the descriptor's number will be used again

    def end(self) -> None:
        with contextlib.suppress(IndexError):
            os.close(self._open.pop())


def wait_for_end(path: str, name: str, seconds: float) -> None:
    """Returning early is safe: the request's finalizer waits too, but blocks training."""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(OSError):
        while os.readlink(path) == name and time.monotonic() < deadline:
            time.sleep(_LOOK_AGAIN_S)
