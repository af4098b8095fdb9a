"""What a filesystem allows. Each probe is the code that a save runs, and that code says what it lacks."""

import functools
import os
import shutil
from collections.abc import Callable
from typing import NamedTuple

from ...config import FastCkptConfig
from ...errors import FastCkptError, describe
from ...format.metadata import METADATA
from ...format.names import COMMON_FILE
from ...stores import files, filesystems
from ...stores.base import Storage
from ...stores.free_space import free_bytes
from ...stores.posix import PosixStore
from ...stores.staged_directory import StagedDirectory
from ...timing.record import format_bytes
from ...util.notices import collected_warnings
from ...util.threads import within
from . import round_trip
from .findings import Findings


class _Probe(NamedTuple):
    name: str
    run: Callable[[PosixStore], object]
    warning: str | None  # the key of the warning with which a save goes on. With None, any error is a lack.
    lost: str


def _lock(store: PosixStore) -> None:
    with store.locked():
        pass


def _replace_a_checkpoint(store: PosixStore) -> None:
    for content in (b"old", b"new"):
        commit = store.commit({METADATA: content, COMMON_FILE: content}, (), ())
        commit.stage()
        commit.publish()


def _stage_a_directory(store: PosixStore) -> None:
    staged = StagedDirectory(store.path_of("step"))
    try:
        staged.begin()
    finally:
        staged.release()


def _link(store: PosixStore) -> None:
    store.write("file", b"")
    if not store.link("link", store, "file"):
        raise FastCkptError("the filesystem refuses hard links")


_PROBES = (
    _Probe(
        "O_DIRECT",
        lambda store: store.target("direct"),
        "O_DIRECT",
        "No guarantee. Writes go through the page cache, which may be slower",
    ),
    _Probe(
        "rename",
        lambda store: store.write("file", b"content"),
        "rename",
        "Commits are not atomic: a kill can lose a tracker, or the checkpoint that is being replaced",
    ),
    _Probe(
        "directory rename",
        _stage_a_directory,
        None,
        "Trainer, DeepSpeed and verl save by themselves, without checksums, keep or asynchronous",
    ),
    _Probe(
        "directory fsync",
        lambda store: files.sync_directory(store.path),
        "dir fsync",
        "Whether a commit survives a power loss is up to the filesystem",
    ),
    _Probe(
        "symlinks",
        _replace_a_checkpoint,
        "symlink",
        "A kill while a checkpoint is replaced can leave its small files from two saves",
    ),
    _Probe("hard links", _link, None, "No guarantee. A step that is saved under two names is written twice"),
    _Probe("locks", _lock, "lock", "Two jobs that save here at once can damage each other's checkpoints"),
)


def examine(found: Findings, config: FastCkptConfig | None, timeout: float) -> None:
    try:
        existing = within(timeout, found.path, lambda: _nearest_existing(found.path))
        within(timeout, existing, lambda: _describe(found, existing))
        scratch = os.path.join(existing, f".fast-ckpt-doctor-{files.token()}")
    except OSError as error:
        found.fail("permissions", describe(error))
        return
    # A missing path is made inside the scratch directory, so that a job that starts now never sees it go.
    store = PosixStore(os.path.join(scratch, os.path.relpath(found.path, existing)), timeout)
    try:
        _check_permissions(found, store, config)
        for probe in _PROBES:
            if not found.failures:
                _try(found, probe, store.child(probe.name))
        round_trip.examine(found, store.path_of("run"), config, timeout)
    finally:
        _remove(found, scratch, timeout)


def _nearest_existing(path: str) -> str:
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path


def _describe(found: Findings, existing: str) -> None:
    found.filesystem, found.free_bytes = filesystems.filesystem_of(existing), free_bytes(existing)
    if existing != found.path:
        found.notes.append(f"It does not exist yet, so it was tried in {existing}")
    if filesystems.storage_of(existing) is Storage.MEMORY:
        found.notes.append("It is in this node's memory, so its checkpoints are lost with the node")
    if found.free_bytes is None:
        found.lack("room", "the filesystem does not report it", "No alert comes before it is full")
    elif found.free_bytes:
        found.allow("room", f"{format_bytes(found.free_bytes)} free; a quota does not show here")
    else:
        found.lack("room", "the filesystem is full", "Only a user with reserved space can save")


def _check_permissions(found: Findings, store: PosixStore, config: FastCkptConfig | None) -> None:
    backend = config.backend if config else "auto"
    try:
        store.make()
        PosixStore(found.path, store.timeout).entries()  # A resume lists it.
        found.backend = backend if backend == "stock" else store.target(backend).backend
    except OSError as error:
        error.filename = found.path  # The scratch directory's name would only confuse.
        found.fail("permissions", describe(error))
    except FastCkptError as error:
        found.fail("permissions", describe(error))
    else:
        found.allow("permissions")


def _try(found: Findings, probe: _Probe, store: PosixStore) -> None:
    try:
        with collected_warnings() as warnings:
            store.make()
            within(store.timeout, store.path, functools.partial(probe.run, store))
    except (OSError, FastCkptError) as error:
        if probe.warning:
            found.fail(probe.name, describe(error))
        else:
            found.lack(probe.name, describe(error).replace(store.path, found.path), probe.lost)
        return
    if keys := [key for key in warnings if probe.warning and key.startswith(probe.warning)]:
        found.explained.update(keys)
        found.lack(probe.name, warnings[keys[0]].replace(store.path, found.path), probe.lost)
    else:
        found.allow(probe.name)


def _remove(found: Findings, scratch: str, timeout: float) -> None:
    def remove() -> None:
        if os.path.lexists(scratch):
            shutil.rmtree(scratch)

    try:
        within(timeout, scratch, remove)
    except OSError as error:
        found.notes.append(f"{scratch} could not be removed: {describe(error)}")
