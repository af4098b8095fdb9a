"""A checkpoint that is one file. It is written under a hidden name, gets its trailer, and is renamed."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Self

from ..errors import SaveError, describe
from ..format.layout import FileEnding, Layout
from ..saving.files import SaveFiles
from ..saving.plan import Plan
from ..stores import files
from ..stores.base import Store, Target
from ..stores.claims import ClaimedTemporary
from ..stores.posix import PosixStore
from ..util.threads import within

# It makes what follows the frames, from their places and CRCs.
Ending = Callable[[Layout, Sequence[int]], FileEnding]


def end_file(path: str, ending: FileEnding, *, sync: bool) -> os.stat_result:
    # The mode "ab" would make a file that is gone anew, with nothing in it but the ending.
    with files.naming(path), open(path, "r+b") as file:
        file.seek(ending.offset)
        file.write(ending.content)
        file.flush()
        has_padding = os.fstat(file.fileno()).st_size > file.tell()
        with contextlib.nullcontext() if has_padding else contextlib.suppress(OSError):
            file.truncate()  # XFS would also keep as much again in reserve behind an append.
        if sync:
            os.fsync(file.fileno())
        return os.fstat(file.fileno())


class OneFile(SaveFiles):
    """One rank saves it."""

    def __init__(self, store: Store, ending: Ending) -> None:
        if not isinstance(store, PosixStore):
            raise SaveError(f"{store.path} is a URL, and a single file can only be saved to a filesystem")
        self.path, self.directory = store.path, PosixStore(os.path.dirname(store.path), store.timeout)
        self._ending, self._temporary = ending, ClaimedTemporary(store.path)
        self._version: tuple[int, ...] | None = None  # once it is published

    def claim(self, *, is_busy: bool) -> bool:
        within(self.directory.timeout, self.path, self._temporary.claim)
        return True

    def assign_names(self, plan: Plan, tag: int | None) -> None:
        self.names, self._layout = [os.path.basename(self._temporary.path)], plan.layout

    def publish(self, crcs: Sequence[int]) -> bool:
        temporary = self._temporary.path
        status = end_file(temporary, self._ending(self._layout, crcs), sync=True)
        self.trailer_bytes = status.st_size - self._layout.nbytes
        files.publish(temporary, self.path)
        files.sync_ancestors(self.path)
        self._version = files.version(status)
        self.release()
        return False

    def release(self) -> None:
        self._temporary.release()

    def probe_sharing(self, earlier: Self, target: Target, *, is_written: bool) -> None:
        earlier._check_unchanged(os.stat(earlier.path))
        with open(self._temporary.claim_path, "rb") as empty:  # A clone of it costs nothing.
            self._clone(empty.fileno(), earlier, 0)
        files.remove(self._temporary.path)

    def share(self, earlier: Self, number: int, nbytes: int) -> None:
        """This takes a reflink instead of a hard link, because each file has a trailer of its own."""

        def clone() -> None:
            with open(earlier.path, "rb") as source:
                earlier._check_unchanged(os.fstat(source.fileno()))
                self._clone(source.fileno(), earlier, nbytes)

        within(self.directory.timeout, self.path, clone)

    def _check_unchanged(self, status: os.stat_result) -> None:
        if files.version(status) != self._version:
            raise FileNotFoundError(f"{self.path} is no longer the file that was saved")

    def _clone(self, source: int, earlier: Self, nbytes: int) -> None:
        try:
            self._temporary.clone(source, nbytes)
        except OSError as error:
            raise SaveError(f"it takes no reflink from {earlier.path}: {describe(error)}") from error
