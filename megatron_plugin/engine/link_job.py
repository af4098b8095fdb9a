"""Takes the place of a `WriteJob` whose files another job writes too, byte for byte."""

import concurrent.futures
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..errors import SaveError, describe
from ..stores.base import Store
from ..util.threads import in_thread
from .snapshot import Snapshot
from .write_job import WriteJob

_LOOK_AGAIN_S = 0.2
_CLEANUP_WAIT_S = 5.0


class Files(NamedTuple):
    """One rank's data files of one save, which may still be being written."""

    store: Store
    names: Sequence[str]
    job: WriteJob


class LinkJob:
    """Links `source` into `store` as `names`, in the background, once it is durable. Fails if that does.

    `snapshot` is the finished one that showed the files to be the same.
    """

    def __init__(self, source: Files, snapshot: Snapshot, store: Store, names: Sequence[str]) -> None:
        self.snapshot = snapshot
        self.error: BaseException | None = None
        self.write_s, self.finished_at = 0.0, time.monotonic()
        self._store, self._names = store, names
        self._linked: list[str] = []
        self._source: Files | None = source
        self._task = in_thread(self._run)

    @property
    def done(self) -> bool:
        return self._task.done() and self.error is None

    def when_ended(self, callback: Callable[[], object]) -> None:
        self._task.add_done_callback(lambda _: callback())

    def wait(self, seconds: float | None) -> None:
        """The source and the store each give up after their timeout."""
        concurrent.futures.wait([self._task], seconds)

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error

    def discard(self) -> None:
        """Stop, and remove the links."""
        self.fail(SaveError("the save was cancelled"))
        concurrent.futures.wait([in_thread(self._remove_links)], _CLEANUP_WAIT_S)

    def _run(self) -> None:
        source, self._source = self._source, None  # which holds a snapshot's memory
        try:
            assert source
            while not (source.job.done or self.error):
                if cause := source.job.error:
                    raise SaveError(f"it shares the files of {source.store.path}: {describe(cause)}")
                source.job.wait(_LOOK_AGAIN_S)
            self._link(source)
        except FileExistsError as error:
            self._linked.pop()  # That name is another save's.
            self.fail(error)
        except BaseException as error:
            self.fail(error)

    def _link(self, source: Files) -> None:
        started = time.monotonic()
        for name, old, size in zip(self._names, source.names, self.snapshot.layout.file_sizes, strict=True):
            if self.error:
                return
            self._linked.append(name)
            if not self._store.link(name, source.store, old):
                raise SaveError(f"a hard link to {source.store.path_of(old)} was refused")
            if self._store.size(name) != size:
                raise SaveError(f"{source.store.path_of(old)} has changed since it was written")
        self.finished_at = time.monotonic()
        self.write_s = self.finished_at - started

    def _remove_links(self) -> None:
        self.wait(None)
        for name in self._linked:
            self._store.remove(name)
