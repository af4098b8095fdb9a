"""A job that takes the place of a `WriteJob` whose files another job writes too, byte for byte."""

import concurrent.futures
import threading
import time
from collections.abc import Callable, Sequence

from ..errors import SaveError, describe
from ..stores.base import Store
from ..util.threads import in_thread
from .snapshot import Snapshot
from .write_job import WriteJob

_LOOK_AGAIN_S = 0.2
_CLEANUP_WAIT_S = 5.0


class LinkJob:
    """Makes the files `names` in the background, once `source` has made its own durable, or fails with it.

    `snapshot` is the finished one that showed the files to be the same. `link` gets each number and size,
    and `sync` then makes all links durable.
    """

    def __init__(
        self,
        source: WriteJob,
        snapshot: Snapshot,
        store: Store,
        names: Sequence[str],
        link: Callable[[int, int], None],
        sync: Callable[[], None],
    ) -> None:
        self.snapshot = snapshot
        self.error: BaseException | None = None
        self.write_s, self.finished_at = 0.0, time.monotonic()
        self._store, self._names, self._link, self._sync = store, names, link, sync
        self._is_past_linking = threading.Event()
        self._linked: list[str] = []
        self._source: WriteJob | None = source
        self._task = in_thread(self._run)

    @property
    def done(self) -> bool:
        return self._task.done() and self.error is None

    def when_ended(self, callback: Callable[[], object]) -> None:
        self._task.add_done_callback(lambda _: callback())

    def wait(self, seconds: float | None) -> None:
        """The source and the store each give up after their timeout."""
        concurrent.futures.wait([self._task], seconds)

    def wait_for_links(self) -> None:
        """Return once all names exist or the job has failed, without waiting for `sync`."""
        self._is_past_linking.wait()

    def fail(self, error: BaseException) -> None:
        self.error = self.error or error

    def discard(self) -> None:
        """Stop, and remove the links."""
        self.fail(SaveError("the save was cancelled"))
        concurrent.futures.wait([in_thread(self._remove_links)], _CLEANUP_WAIT_S)

    def _run(self) -> None:
        source, self._source = self._source, None  # It holds a snapshot's memory.
        try:
            assert source
            while not (source.done or self.error):
                if cause := source.error:
                    raise SaveError(f"the save whose files it shares has failed: {describe(cause)}")
                source.wait(_LOOK_AGAIN_S)
            self._link_all()
        except FileExistsError as error:
            self._linked.pop()  # That name is another save's.
            self.fail(error)
        except BaseException as error:
            self.fail(error)
        finally:
            self._is_past_linking.set()

    def _link_all(self) -> None:
        started = time.monotonic()
        for number, size in enumerate(self.snapshot.layout.file_sizes):
            if self.error:
                return
            self._linked.append(self._names[number])
            self._link(number, size)
        self._is_past_linking.set()
        self._sync()
        self.finished_at = time.monotonic()
        self.write_s = self.finished_at - started

    def _remove_links(self) -> None:
        self.wait(None)
        for name in self._linked:
            self._store.remove(name)
