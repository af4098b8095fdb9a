"""Notices that a save would write the same data files as an earlier one, and shares those instead.

Only content counts as evidence: a tensor's identity, version and step say nothing of a change in place.

All ranks link only if each finds the same dtypes, shapes and offsets, the same CRC-32 of each shard
(computed afresh), the same SHA-256 of each pickled object, and a filesystem that allows a trial link. A
changed shard has one chance in 2**32 of keeping its CRC. The second save writes its own small files and has
its own commit. If it is async, it links once the first save is durable, and fails if that one fails. In its
record, `stage_s` is the comparison and `write_s` the linking.
"""

import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..distributed.ranks import Ranks, attempt
from ..engine.checksum_job import checksum_job, checksum_now
from ..engine.link_job import LinkJob
from ..engine.resources import IoResources
from ..engine.snapshot import Snapshot
from ..engine.write_job import WriteJob
from ..errors import SaveError, describe
from ..format.layout import Layout
from ..stores.base import Target
from ..util.notices import warn_once
from ..util.threads import within
from .files import SaveFiles

# One step may be saved as a top-k and a `-last` checkpoint, each with its EMA weights.
_KEPT_SAVES = 4
_LOOK_AGAIN_S = 0.2


class PendingWrite(NamedTuple):
    """What one rank is about to write."""

    layout: Layout
    sources: Sequence[torch.Tensor]
    files: SaveFiles
    target: Target
    asynchronous: bool


class _EarlierSave(NamedTuple):
    files: SaveFiles
    job: WriteJob
    summing: WriteJob  # once it is done, the snapshot has its CRCs
    objects: bytes


class DuplicateSaves:
    """The saves since `forget`, which all ranks call together whenever the state is sure to have changed."""

    def __init__(self, resources: IoResources) -> None:
        self._resources = resources
        self._earlier: list[_EarlierSave] = []
        self._has_saved = False  # unlike `_earlier`, the same on all ranks after a failure

    def forget(self) -> None:
        self._earlier, self._has_saved = [], False

    def link(self, save: PendingWrite, ranks: Ranks) -> tuple[LinkJob | None, bool]:
        """Return a job on every rank, or on none. Without one the caller writes, and calls `remember`.

        This is collective. It also returns whether some rank had begun to link, and has given that up.
        """
        is_first_save, self._has_saved = not self._has_saved, True
        if is_first_save:
            return None, False
        job, error = attempt(functools.partial(self._link_if_same, save))
        doing, is_agreed = f"saving {save.files.path}", False
        try:
            any_writes, any_links = ranks.agree(
                error, job is None, job is not None, doing=doing, timeout=save.files.directory.timeout
            )
            is_agreed = not any_writes
        finally:
            if job and not is_agreed:
                job.discard()
        return (job, False) if is_agreed else (None, bool(any_links))

    def remember(self, save: PendingWrite, job: WriteJob) -> list[WriteJob]:
        """Call this before the job's snapshot starts. The save must also drive the jobs that it returns."""
        # Checksums run ahead of the disk, so that a repeat need not wait for the write.
        more = (
            [checksum_job(self._beside_writers, job.snapshot, save.target, save.files.names)]
            if save.asynchronous
            else []
        )
        earlier = _EarlierSave(save.files, job, more[0] if more else job, _objects(save))
        self._earlier = [*self._earlier, earlier][-_KEPT_SAVES:]
        return more

    @functools.cached_property
    def _beside_writers(self) -> IoResources:
        """An async save occupies the usual threads and blocks until it is written."""
        return IoResources(self._resources.config)

    def _link_if_same(self, save: PendingWrite) -> LinkJob | None:
        objects = _objects(save)
        candidates = [
            earlier
            for earlier in self._earlier
            if earlier.objects == objects
            and _is_same_layout(earlier.job.snapshot.layout, save.layout)
            and _can_link(earlier, save)
        ]
        if not candidates:
            return None
        resources = self._beside_writers if save.asynchronous else self._resources
        snapshot = checksum_now(resources, save.layout, save.sources, save.target, save.files.names)
        if not resources.config.keep_staging:
            self._beside_writers.release()
        for earlier in candidates:
            summing = earlier.summing
            while not (summing.done or summing.error):
                summing.wait(_LOOK_AGAIN_S)
            if summing.done and not earlier.job.error and summing.snapshot.crcs == snapshot.crcs:
                return _start_linking(earlier, snapshot, save.files)
        return None


def _objects(save: PendingWrite) -> bytes:
    """Hash the pickles, which a snapshot does not checksum. A CRC won't do, as they hold their own."""
    digest = hashlib.sha256()
    for frame, source in zip(save.layout.frames, save.sources, strict=True):
        if not frame.crc_at:
            digest.update(source.numpy().data)
    return digest.digest()


def _is_same_layout(one: Layout, other: Layout) -> bool:
    """Frames hold dtypes and shapes. Keys are in the metadata or trailer, which each save writes anew."""
    return one is other or (
        one.frames == other.frames and one.places == other.places and one.file_sizes == other.file_sizes
    )


def _can_link(earlier: _EarlierSave, save: PendingWrite) -> bool:
    """This comes first, since it spares a comparison, and a link that fails later may come too late."""
    if earlier.job.error:
        return False
    files = save.files
    probe = functools.partial(files.probe_sharing, earlier.files, save.target, is_written=earlier.job.done)
    try:
        within(files.directory.timeout, files.path, probe)
    except (OSError, SaveError) as error:
        _say_written_again(files.path, error)
        return False
    return True


def _start_linking(earlier: _EarlierSave, snapshot: Snapshot, files: SaveFiles) -> LinkJob | None:
    is_written, link = earlier.job.done, functools.partial(files.share, earlier.files)
    job = LinkJob(earlier.job, snapshot, files.directory, files.names, link, files.sync_shared)
    if is_written:  # A failure should show now, while the tensors can still be written instead.
        job.wait_for_links()
    if not job.error:
        return job
    _say_written_again(files.path, job.error)
    job.discard()
    return None


def _say_written_again(path: str, cause: BaseException) -> None:
    if not isinstance(cause, FileNotFoundError):  # The earlier checkpoint was deleted or replaced.
        warn_once(
            f"{path} is written in full, though its step was saved before: {describe(cause)}", key="link"
        )
