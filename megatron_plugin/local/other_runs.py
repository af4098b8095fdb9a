"""Removes what other runs have left in a node's directory, but only with proof that it is of no use."""

import contextlib
import json
import os
from pathlib import Path

from ..errors import FastCkptError
from ..runs.catalog import Catalog
from ..runs.namings import MegatronNaming
from ..stores import store_at
from ..stores.posix import PosixStore
from ..util.paths import is_url
from .line import read_line, read_token
from .nodes import ROOT_PREFIX

OWNER = "owner"
# Start-up waits this long for another run's storage.
_LONGEST_WAIT_S = 5.0


def owner_file(token: str, run: str) -> bytes:
    """The token and the run's directory; for a path, also its mount point and what is mounted there."""
    if is_url(run):
        return json.dumps([token, run]).encode()
    real = Path(run).resolve()
    mount = next(str(path) for path in (real, *real.parents) if path.is_mount())
    return json.dumps([token, run, mount, _mounted_at(mount)]).encode()


def reclaim_beside(own: PosixStore) -> None:
    parent = PosixStore(os.path.dirname(own.path), own.timeout)
    for name in parent.entries() or ():
        if name.startswith(ROOT_PREFIX) and parent.path_of(name) != own.path:
            # Either its owner can't be told, or its run can't be reached.
            with contextlib.suppress(FastCkptError, OSError, ValueError, TypeError):
                _reclaim_if_outdated(parent, name)
    parent.reclaim()


def _reclaim_if_outdated(parent: PosixStore, name: str) -> None:
    root, naming = parent.child(name), MegatronNaming()
    token, directory, *mount = json.loads(root.read(OWNER, 1 << 16))
    if not (run := store_at(directory, _LONGEST_WAIT_S)):
        return
    if read_token(run) != token:
        # The same URL may mean another service to this job, and the same path another volume.
        if not is_url(directory) and _is_mounted(*mount):
            parent.retire(name)
        return
    lineage, line = Catalog(run, naming).recorded(), read_line(run, token)
    # After a rollback, what the run has left is ahead of the local steps without having passed them.
    if not lineage.head or (line and line.abandoned.keys() & set(lineage.line(lineage.head))):
        return
    head = lineage.nodes[lineage.head]
    for local in naming.names(root):
        if (naming.step(root, local) or 0) <= (head.step or 0):
            root.retire(local)
    root.reclaim()


def _is_mounted(mount: str, identity: list[int] | None = None) -> bool:
    """Earlier releases noted no identity."""
    return os.path.ismount(mount) and identity in (None, _mounted_at(mount))


def _mounted_at(mount: str) -> list[int]:
    status = os.stat(mount)
    return [status.st_dev, status.st_ino]
