"""Storage that answers only once the training thread has polled again, so that a poll that waits fails."""

import contextlib
import os
import threading
from unittest import mock

from megatron_plugin.stores.objects.bucket import Bucket

_PATIENCE_S = 30


class HeldStorage:
    """While `is_on`, it holds each fsync, rename and bucket request until two more polls have returned."""

    def __init__(self):
        self.is_on, self.held, self.was_waited_for = False, 0, False
        self._polls, self._changed = 0, threading.Condition()

    @contextlib.contextmanager
    def installed(self):
        with contextlib.ExitStack() as patches:
            for owner, name in ((os, "fsync"), (os, "rename"), (os, "replace"), (Bucket, "_client")):
                patches.enter_context(mock.patch.object(owner, name, self._holding(getattr(owner, name))))
            yield self

    def poll_while(self, is_pending, poll):
        while is_pending():
            poll()
            with self._changed:
                self._polls += 1
                self._changed.notify_all()
                self._changed.wait(0.002)
        with self._changed:
            self.is_on = False
            self._changed.notify_all()
        assert self.held and not self.was_waited_for, "training has waited for storage"

    def _holding(self, real):
        def call(*arguments, **options):
            with self._changed:
                self.held, enough = self.held + self.is_on, self._polls + 2
                if not self._changed.wait_for(lambda: not self.is_on or self._polls >= enough, _PATIENCE_S):
                    self.is_on, self.was_waited_for = False, True
            return real(*arguments, **options)

        return call
