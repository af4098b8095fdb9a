"""Keeps a sink's delays and errors away from training."""

import os
import queue
import threading
from collections.abc import Callable

from ..errors import describe
from ..notices import warn_once

_Entry = tuple[Callable[[], object], threading.Event]


class SinkThread:
    """Runs one sink's calls in order, on a thread of its own, so that it can hold up no other sink."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._pid: int | None = None
        self._last = threading.Event()
        self._last.set()

    @property
    def idle(self) -> bool:
        return self._last.is_set() or self._pid != os.getpid()

    def submit(self, call: Callable[[], object]) -> None:
        if self._pid != os.getpid():  # first use, or a fork has left the thread behind
            self._calls: queue.SimpleQueue[_Entry | None] = queue.SimpleQueue()
            self._pid = os.getpid()
            threading.Thread(target=self._serve, name=f"fast-ckpt-log-{self.name}", daemon=True).start()
        self._last = done = threading.Event()
        self._calls.put((call, done))

    def wait(self, seconds: float) -> bool:
        """Whether every call submitted so far has run, after `seconds` at most."""
        if self._pid != os.getpid():
            return True
        reached = threading.Event()  # not `_last`: two threads may submit at once
        self._calls.put((tuple, reached))
        return reached.wait(max(0.0, seconds)) or self.idle

    def close(self, seconds: float) -> None:
        if self._pid == os.getpid():
            self.wait(seconds)
            self._calls.put(None)

    def _serve(self) -> None:
        while entry := self._calls.get():
            call, done = entry
            try:
                call()
            except BaseException as error:  # a sink's sys.exit() must not end the thread
                warn_once(
                    f"logging to {self.name} failed, training goes on: {describe(error)}", key=self.name
                )
            done.set()
