"""What the tier takes of a node's directory, and gives back."""

import concurrent.futures
import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..errors import FastCkptError, describe
from ..format.trackers import TEXT_TRACKER
from ..notices import warn_once
from ..runs.catalog import Catalog
from ..runs.namings import MegatronNaming
from ..stores.posix import PosixStore
from ..threads import in_thread
from ..timing.record import format_bytes
from .manifest import read_token
from .nodes import ROOT_PREFIX, Nodes

_OWNER = "owner"  # the token, the run's directory, and where that is mounted
STEPS_HELD = 2  # the newest whole one, and the one that is being written


class Space:
    """Only a node's leader changes anything, and no failure here stops training."""

    def __init__(self, nodes: Nodes) -> None:
        self._nodes, self._root = nodes, nodes.root
        self._reclaiming: list[concurrent.futures.Future[object]] = []

    def claim(self, run: str, token: str) -> None:
        """Also removes what other runs have left, once they are deleted or have got further."""
        if not self._nodes.is_leader:
            return
        parent = PosixStore(os.path.dirname(self._root.path), self._root.timeout)
        with self._tolerating():
            mount = next(
                path for path in (Path(run).resolve(), *Path(run).resolve().parents) if path.is_mount()
            )
            self._root.write(_OWNER, json.dumps([token, run, str(mount)]).encode())
            self.add_tracker()
            for name in parent.entries() or ():
                if name.startswith(ROOT_PREFIX) and parent.path_of(name) != self._root.path:
                    with contextlib.suppress(
                        FastCkptError, ValueError, TypeError
                    ):  # whose it is can't be told
                        _reclaim_if_outdated(parent, name)
            parent.reclaim()

    def add_tracker(self) -> None:
        """Older releases of Megatron look for it before they ask what it says."""
        if self._nodes.is_leader and not self._root.exists(TEXT_TRACKER):
            self._root.write(TEXT_TRACKER, b"0")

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


def _reclaim_if_outdated(parent: PosixStore, name: str) -> None:
    root, naming = parent.child(name), MegatronNaming()
    token, directory, mount = json.loads(root.read(_OWNER, 1 << 16))
    if not os.path.ismount(mount):  # so a deleted run can't be told from one that this job does not see
        return
    if read_token(run := PosixStore(directory, parent.timeout)) != token:
        return parent.retire(name)
    lineage = Catalog(run, naming).recorded()
    shared_step = lineage.nodes[lineage.head].step if lineage.head else None
    for local in naming.names(root):
        if (naming.step(root, local) or 0) <= (shared_step or 0):
            root.retire(local)
    root.reclaim()
