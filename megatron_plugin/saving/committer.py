"""The first rank's part in a save: it claims the directory, and later commits or undoes the save."""

import concurrent.futures
import queue
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future
from typing import Any

from ..format.metadata import tag_in
from ..stores import files
from ..stores.base import CLAIM_SUFFIX, Commit, Store
from ..util.notices import warn_once
from ..util.threads import fulfil, in_thread

Contents = Callable[[], Mapping[str, bytes | None]]


class Committer:
    """One thread stages the commit, and then obeys the first verdict that it gets, and no other.

    So whatever interrupts the calling thread, and however often that asks again, the commit runs once.
    """

    def __init__(self, store: Store, *, may_lack_files: bool) -> None:
        self.staged: Future[None] = Future()
        self.ended: Future[bool] | None = None  # whether other ranks' files are not in this directory
        self._store, self._may_lack_files = store, may_lack_files
        self._verdicts: queue.SimpleQueue[Callable[[], bool]] = queue.SimpleQueue()
        self._commit: Commit | None = None
        self._data_files: Collection[str] = ()
        self.claims: list[str] = []

    def claim(self) -> bool:
        """Before any rank writes. Returns whether the data files may have torch's own names."""
        if self._store.takes_claims:
            self.claims = [f".{files.token()}{CLAIM_SUFFIX}"]
        return any(map(self._store.claim, self.claims))

    def stage(self, contents: Contents, data_files: Collection[str], own_files: Collection[str]) -> None:
        def stage() -> None:
            self._commit = self._store.commit(contents(), data_files, [*own_files, *self.claims])
            self._commit.stage()

        def run() -> bool:
            fulfil(self.staged, stage, ())
            return self._verdicts.get()()

        self._data_files = data_files
        self.ended = in_thread(run)

    def commit(self) -> None:
        self._verdicts.put(self._publish)

    def undo(self, seconds: float, *, with_data_files: bool) -> None:
        """Waits for `seconds` at most. Without effect after `commit`."""
        self._verdicts.put(lambda: self._discard(with_data_files))
        ending: Future[Any] = self.ended or in_thread(self._remove_claim)
        concurrent.futures.wait([ending], seconds)

    def _publish(self) -> bool:
        try:
            self.staged.result()
            assert self._commit
            lacks_files = self._commit.publish(may_lack_files=self._may_lack_files)
        except BaseException:
            self._remove_claim()
            raise
        if lacks_files:
            warn_once(
                f"a rank has saved into a directory of its own, so {self._store.path} is a whole checkpoint "
                "only once those are merged. Until then it is not checked, resumed from or counted by keep",
                key="directories apart",
            )
        return lacks_files

    def _discard(self, with_data_files: bool) -> bool:
        if self._commit:
            self._commit.discard()
        if with_data_files:
            has_its_claim = all(map(self._store.exists, self.claims))
            for name in self._data_files:
                if has_its_claim or tag_in(name):  # Or the name may be another save's by now.
                    self._store.remove(name)
        self._remove_claim()
        return False

    def _remove_claim(self) -> None:
        for name in self.claims:
            self._store.remove(name)
