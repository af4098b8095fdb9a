"""What the tier takes of a node's directory, and gives back."""

import concurrent.futures
import contextlib
import functools
import os
import shutil
from collections.abc import Iterator

from ..engine import budget
from ..errors import FastCkptError, SaveError, describe
from ..format.trackers import TEXT_TRACKER
from ..runs.namings import MegatronNaming
from ..stores.base import Storage
from ..stores.posix import PosixStore
from ..timing.record import format_bytes
from ..util.notices import warn_once
from ..util.threads import in_thread, within
from .nodes import Nodes
from .other_runs import OWNER, owner_file, reclaim_beside

STEPS_HELD = 2  # the newest whole one, and the one that is being written
# Of the memory that training leaves free, a RAM disk may take this much.
_MEMORY_SHARE = 0.8


class Space:
    """Only a node's leader changes anything, and no failure here stops training."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes, self._root = nodes, nodes.root
        self._reclaiming: list[concurrent.futures.Future[object]] = []
        self._owner: bytes | None = None

    @functools.cached_property
    def is_memory(self) -> bool:
        return self._root.storage() is Storage.MEMORY

    def claim(self, run: str, token: str) -> None:
        if self._nodes.is_leader:
            with self._tolerating():
                self._owner = within(self._root.timeout, run, lambda: owner_file(token, run))
                self._nodes.make_root()
                self._root.write(OWNER, self._owner)
                add_tracker(self._root)

    def reclaim_from_other_runs(self) -> None:
        if self._nodes.is_leader:
            with self._tolerating():
                reclaim_beside(self._root)

    def make_step(self, name: str, mark: str, nbytes: int) -> None:
        """Make a new step's directory, once the space of earlier ones is free. Raises if it can't."""
        if not self._nodes.is_leader:
            return
        self.wait()
        self._nodes.make_root()  # a cleaner, such as systemd's RemoveIPC, may have been here
        if self._owner and not self._root.exists(OWNER):
            self._root.write(OWNER, self._owner)
            add_tracker(self._root)
        if self.is_memory:
            used = self._used()
            if shortage := self._lack_of_memory(used + max(used, nbytes), used):
                raise SaveError(shortage)
        path = self._root.path_of(name)
        within(self._root.timeout, path, lambda: os.mkdir(path, 0o700))
        self.leave_mark(name, mark)

    def leave_mark(self, name: str, mark: str) -> None:
        """An empty file in a step's directory, which any rank may make."""
        path = self._root.path_of(f"{name}/{mark}")
        within(self._root.timeout, path, lambda: os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)))

    def keep_only(self, name: str | None) -> None:
        if self._nodes.is_leader:
            with self._tolerating():
                for other in set(MegatronNaming().names(self._root)) - {name}:
                    self._root.retire(other)
            self._reclaiming.append(in_thread(self._root.reclaim))

    def wait(self) -> None:
        """Until what was given back is free."""
        concurrent.futures.wait(self._reclaiming, self._root.timeout)
        self._reclaiming = []

    def shortage(self, needed: int) -> str | None:
        if not self._nodes.is_leader:
            return None
        return self._lack(shutil.disk_usage(self._root.path).free + self._used(), needed, "")

    def memory_shortage(self, needed: int) -> str | None:
        """A RAM disk's files count against the job's memory limit, which its free space does not show."""
        is_asked = self._nodes.is_leader and self.is_memory
        return self._lack_of_memory(needed, self._used()) if is_asked else None

    def _lack_of_memory(self, needed: int, used: int) -> str | None:
        room = int(_MEMORY_SHARE * max(0, budget.free_memory() + used))
        return self._lack(room, needed, " of memory to spare")

    def _lack(self, room: int, needed: int, kind: str) -> str | None:
        host = self._nodes.hosts[self._nodes.own]
        text = f"{host} has {format_bytes(room)}{kind}, and needs about {format_bytes(needed)}"
        return text if room < needed else None

    def _used(self) -> int:
        folders = os.walk(self._root.path)
        return sum(
            os.path.getsize(os.path.join(folder, name)) for folder, _, names in folders for name in names
        )

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except (OSError, FastCkptError) as error:
            warn_once(f"could not tidy {self._root.path}: {describe(error)}", key="tidy")


def add_tracker(root: PosixStore) -> None:
    """Older releases of Megatron look for it before they ask what it says."""
    if not root.exists(TEXT_TRACKER):
        root.write(TEXT_TRACKER, b"0")
