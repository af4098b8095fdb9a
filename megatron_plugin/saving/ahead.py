"""Commits a save before its finalizer is called, for a queue that calls that only once and waits for it.

The ranks meet in the rendezvous store. The finalizer still makes its collectives and raises any failure.
It then finds the commit done, or makes it if the ranks have not met here.
"""

import concurrent.futures
import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future

from ..distributed.background_ranks import BackgroundRanks
from ..errors import SaveError
from ..util.threads import in_thread
from .running import RunningSave

_latest: list[Future[None]] = []


def commit_ahead(save: RunningSave, on_end: Callable[[], object]) -> None:
    """All ranks call it. On the first, `on_end` is called once the finalizer would not wait for storage."""
    ranks, earlier = BackgroundRanks(save.ranks, f"ahead/{save.number}", save.timeout), list(_latest)
    save.commits_ahead = True
    save.when_written((written := threading.Event()).set)

    def run() -> None:
        try:
            written.wait()
            with contextlib.suppress(SaveError):  # The finalizer names the rank that is missing.
                (any_has_failed,) = ranks.agree(None, not save.promise_files(), doing="committing")
                if ranks.is_first and not any_has_failed:
                    concurrent.futures.wait(earlier, save.timeout)  # Saves are committed in order.
                    save.publish_ahead()
        finally:
            on_end()

    _latest[:] = [in_thread(run)]
