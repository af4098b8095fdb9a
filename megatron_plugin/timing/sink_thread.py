"""Keeps a sink's delays and errors away from training."""

import os
import queue
import threading
from collections.abc import Callable

from ..errors import describe
from ..util.notices import warn_once

_Entry = tuple[Callable[[], object], threading.Event]


class _Queue:
    def __init__(self) -> None:
        self.calls: queue.SimpleQueue[_Entry | None] = queue.SimpleQueue()
        self.is_served = threading.Lock()


class SinkThread:
    """Runs one sink's calls in order, on a thread of its own, so that it can hold up no other sink."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._queues: dict[int, _Queue] = {}  # by process, as a fork leaves the thread behind
        self._last = threading.Event()
        self._last.set()

    @property
    def idle(self) -> bool:
        return self._last.is_set() or os.getpid() not in self._queues

    def submit(self, call: Callable[[], object]) -> None:
        own = self._queues.get(os.getpid()) or self._queues.setdefault(os.getpid(), _Queue())
        self._last = done = threading.Event()
        own.calls.put((call, done))
        if not own.is_served.locked():
            name = f"fast-ckpt-log-{self.name}"
            threading.Thread(target=self._serve, args=(own,), name=name, daemon=True).start()

    def wait(self, seconds: float) -> bool:
        """Whether every call submitted so far has run, after `seconds` at most."""
        if not (own := self._queues.get(os.getpid())):
            return True
        reached = threading.Event()  # not `_last`: two threads may submit at once
        own.calls.put((tuple, reached))
        return reached.wait(max(0.0, seconds)) or self.idle

    def close(self, seconds: float) -> None:
        self.wait(seconds)
        if own := self._queues.get(os.getpid()):
            own.calls.put(None)

    def _serve(self, own: _Queue) -> None:
        if not own.is_served.acquire(blocking=False):  # Two callers have each started a thread.
            return
        while entry := own.calls.get():
            call, done = entry
            try:
                call()
            except BaseException as error:  # a sink's sys.exit() must not end the thread
                warn_once(
                    f"logging to {self.name} failed, training goes on: {describe(error)}", key=self.name
                )
            done.set()
