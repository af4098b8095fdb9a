"""Cuts a save short: with a kill at a file operation, or with an interrupt at a line."""

import contextlib
import errno
import itertools
import os
import threading
import time
from dataclasses import dataclass

from megatron_plugin import FastCkptError
from megatron_plugin.util import threads

from . import faults
from .interrupts import at_each_line

_CHANGES = ("open", "pwrite", "fsync", "replace", "rename", "unlink", "mkdir", "rmdir", "symlink")
_LONGEST_WAIT_S = 60


@dataclass(frozen=True)
class Kill:
    """After this many file operations, nothing changes on the disk."""

    operations: int


@dataclass(frozen=True)
class Interrupt:
    """The calling thread gets a `KeyboardInterrupt` after this many lines of our code."""

    lines: int


class Outcome:
    """Runs one action of a job under `root`, cuts it short if asked to, and notes what has happened."""

    def __init__(self, root, action, cut=None, bury=lambda: None):
        """`bury` frees what a killed job holds, while it can still change nothing."""
        self._root, self._cut = str(root), cut
        self._operations, self._lines = itertools.count(), itertools.count()
        self.renamed = set()  # the names that files were renamed to
        self.was_killed = self.was_interrupted = False
        with contextlib.ExitStack() as stack:
            for call in _CHANGES:
                stack.enter_context(self._watching(call))
            try:
                if isinstance(cut, Interrupt):
                    at_each_line(action, self._on_line)
                else:
                    action()
            except KeyboardInterrupt:
                if not self.was_interrupted:
                    raise
            except (FastCkptError, OSError):
                if not self.was_killed:
                    raise
            wait_until_threads_are_idle()
            if self.was_killed:
                with contextlib.suppress(FastCkptError, OSError):
                    bury()
                wait_until_threads_are_idle()

    def _on_line(self, place):
        if next(self._lines) == self._cut.lines:
            self.was_interrupted = True
            raise KeyboardInterrupt

    def _watching(self, call):
        def change(real, target, *rest, **keywords):
            is_change = call != "open" or rest[0] & os.O_CREAT
            if is_change and isinstance(self._cut, Kill) and next(self._operations) >= self._cut.operations:
                self.was_killed = True
                raise OSError(errno.EIO, "killed")
            result = real(target, *rest, **keywords)
            if call == "replace":
                self.renamed.add(os.path.basename(rest[0]))
            return result

        return faults.intercept(
            call, change, where=lambda path: self._root in path or not os.path.isabs(path)
        )


def wait_until_threads_are_idle():
    """Task threads are kept for the next task, so they can't be joined."""
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while True:
        idle = len(threads._idle)
        alive = [t for t in threading.enumerate() if t.name in ("fast-ckpt-task", "fast-ckpt-commit")]
        if len(alive) == idle == len(threads._idle):
            return
        assert time.monotonic() < deadline, "a thread of the save never ends"
        time.sleep(0.001)
