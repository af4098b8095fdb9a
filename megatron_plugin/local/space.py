"""What the tier takes of a node's directory, and gives back."""

import concurrent.futures
import contextlib
import os
import shutil
from collections.abc import Iterator

from ..errors import FastCkptError, describe
from ..notices import warn_once
from ..runs.namings import MegatronNaming
from ..stores.posix import PosixStore
from ..threads import in_thread
from ..timing.record import format_bytes
from .manifest import read_token
from .nodes import ROOT_PREFIX, Nodes

_OWNER = "owner"  # the token, and the run's directory
STEPS_HELD = 2  # the newest whole one, and the one that is being written


class Space:
    """Only a node's leader changes anything, and no failure here stops training."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes, self._root = nodes, nodes.root
        self._reclaiming: list[concurrent.futures.Future[object]] = []

    def claim(self, run: str, token: str) -> None:
        """Also removes what runs left that have since been deleted, or have gone on without this node."""
        if not self._nodes.is_leader:
            return
        parent = PosixStore(os.path.dirname(self._root.path), self._root.timeout)
        with self._tolerating():
            self._root.write(_OWNER, os.fsencode(f"{token} {run}"))
            for name in parent.entries() or ():
                if name.startswith(ROOT_PREFIX) and parent.path_of(name) != self._root.path:
                    with contextlib.suppress(FastCkptError, ValueError):  # whose it is can't be told
                        theirs, directory = os.fsdecode(parent.read(f"{name}/{_OWNER}", 5000)).split(" ", 1)
                        is_mounted = os.path.isdir(os.path.dirname(directory))
                        if is_mounted and read_token(PosixStore(directory, parent.timeout)) != theirs:
                            parent.retire(name)
            parent.reclaim()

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
        self.wait()
        folders = os.walk(self._root.path)
        used = sum(
            os.path.getsize(os.path.join(folder, name)) for folder, _, names in folders for name in names
        )
        if (room := shutil.disk_usage(self._root.path).free + used) >= needed:
            return None
        host = self._nodes.hosts[self._nodes.own]
        return f"{host} has {format_bytes(room)}, and needs about {format_bytes(needed)}"

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        try:
            yield
        except (OSError, FastCkptError) as error:
            warn_once(f"could not tidy {self._root.path}: {describe(error)}", key="tidy")
