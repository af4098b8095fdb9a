"""The writer threads."""

import queue
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from ..util.threads import fulfil
from .budget import Threads

T = TypeVar("T")


class Workers:
    """Threads that take tasks in order, and end when this object is dropped.

    Not a ThreadPoolExecutor: that joins its threads at exit, so one hung write would keep a failed job alive.
    """

    def __init__(self, threads: Threads) -> None:
        self.threads = threads
        self._tasks: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._progress = [time.monotonic()]
        callers_threads = torch.get_num_threads()
        for index in range(threads.writers):
            ready = threading.Event()
            arguments = (self._tasks, self._progress, threads.intra_op, ready)
            threading.Thread(target=_serve, args=arguments, name=f"fast-ckpt-io-{index}", daemon=True).start()
            weakref.finalize(self, self._tasks.put, None).atexit = False
            ready.wait()
        # A worker's cap also became the count that later threads start with.
        torch.set_num_threads(callers_threads)

    @property
    def last_progress(self) -> float:
        return self._progress[0]

    def submit(self, task: Callable[..., T], *arguments: Any) -> Future[T]:
        future: Future[T] = Future()
        self._tasks.put((future, task, arguments))
        return future


def _serve(
    tasks: queue.SimpleQueue[Any], progress: list[float], intra_op: int, ready: threading.Event
) -> None:
    try:
        torch.get_num_threads()  # a thread's first call resets its count, so it must come before the cap
        torch.set_num_threads(intra_op)
        torch.set_grad_enabled(False)
    finally:
        ready.set()
    while entry := tasks.get():
        fulfil(*entry)
        progress[0] = time.monotonic()
        del entry
