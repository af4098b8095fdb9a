"""Runs what may hang on storage in a thread, so that the caller can give up on it."""

import concurrent.futures
import errno
import inspect
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
_Tasks = queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]]

_MOST_IDLE = 4
_idle: list[_Tasks] = []
os.register_at_fork(after_in_child=_idle.clear)


def in_thread(task: Callable[[], T]) -> Future[T]:
    """A thread that is idle takes the task, because starting one costs more than most calls to storage."""
    future: Future[T] = Future()
    try:
        _idle.pop().put((future, task))
    except IndexError:
        (tasks := _Tasks()).put((future, task))
        threading.Thread(target=_serve, args=(tasks,), name="fast-ckpt-task", daemon=True).start()
    return future


def _serve(tasks: _Tasks) -> None:
    while True:
        fulfil(*tasks.get(), ())
        if len(_idle) >= _MOST_IDLE:
            return
        _idle.append(tasks)


def beside(task: Callable[[], T]) -> Future[T]:
    """In a thread, or right now where the interpreter is exiting, and starts none."""
    try:
        return in_thread(task)
    except RuntimeError:
        fulfil(future := Future[T](), task, ())
        return future


def within(timeout: float | None, path: str, task: Callable[[], T], *, undo: Callable[[T], object] = id) -> T:
    """The task's result, or an `OSError` that names `path` after `timeout`. `undo` gets a late result."""
    if timeout is None:
        return task()
    future = in_thread(task)
    if not concurrent.futures.wait([future], timeout).done:
        future.add_done_callback(lambda late: late.exception() or undo(late.result()))
        raise OSError(errno.ETIMEDOUT, f"no answer from storage for {timeout:g} s, the timeout setting", path)
    try:
        return future.result()
    finally:
        del future  # Or an error's traceback and the future keep each other, and the caller's frames, alive.


def is_called_from(*functions: Callable[..., Any]) -> bool:
    """Whether one of them is further up the stack than the caller, as when a signal handler interrupts it.

    Unlike a flag, the stack can't be left wrong by an exception.
    """
    codes = {id(inspect.unwrap(function).__code__) for function in functions}
    frame = sys._getframe(1).f_back
    while frame and id(frame.f_code) not in codes:
        frame = frame.f_back
    return frame is not None


def fulfil(future: Future[T], task: Callable[..., T], arguments: tuple[Any, ...]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(task(*arguments))
    except BaseException as error:
        future.set_exception(error)
        del future  # As in `within`.
