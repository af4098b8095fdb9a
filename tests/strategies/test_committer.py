"""The thread that commits or undoes a save."""

import contextlib
import time

from megatron_plugin.saving.committer import Committer
from tests.support.interrupts import at_each_line


class SlowFiles:
    def __init__(self):
        self.calls = []

    def stage(self):
        self.calls.append("stage")

    def discard(self, *, with_data_files):
        time.sleep(0.05)
        self.calls.append("discard")

    def release(self):
        self.calls.append("release")


def test_an_undo_has_ended_when_it_returns_wherever_an_interrupt_cut_into_staging():
    places, outcomes = [], set()
    at_each_line((committer := Committer(SlowFiles())).stage, places.append)
    committer.undo(30, with_data_files=True)
    for place in places:

        def interrupt(here, place=place):
            if here == place:
                raise KeyboardInterrupt

        committer = Committer(files := SlowFiles())
        with contextlib.suppress(KeyboardInterrupt):
            at_each_line(committer.stage, interrupt)
        committer.undo(30, with_data_files=True)
        at_return = tuple(files.calls)
        time.sleep(0.1)
        assert tuple(files.calls) == at_return, place
        outcomes.add(at_return)
    assert outcomes == {("release",), ("stage", "discard", "release")}
