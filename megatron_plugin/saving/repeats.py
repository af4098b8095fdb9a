"""Notices that a save would write the same data files as an earlier one, and links those instead.

Only content counts as evidence: a tensor's identity, version and step say nothing of a change in place.
"""

import contextlib
import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..distributed.ranks import Ranks, attempt
from ..engine.checksum_job import checksum_job, checksum_now
from ..engine.link_job import Files, LinkJob
from ..engine.resources import IoResources
from ..engine.snapshot import Snapshot
from ..engine.write_job import WriteJob
from ..errors import describe
from ..format.layout import Layout
from ..format.metadata import data_file_name
from ..stores import files
from ..stores.base import Store, Target
from ..util.notices import warn_once
from ..util.threads import within

# Top-k and `-last`, each with its EMA weights.
KEPT_SAVES = 4
_LOOK_AGAIN_S = 0.2


class PendingWrite(NamedTuple):
    """What one rank is about to write."""

    layout: Layout
    sources: Sequence[torch.Tensor]
    store: Store
    target: Target
    rank: int
    tag: int | None  # None for the names that torch's writer gives
    asynchronous: bool

    @property
    def names(self) -> list[str]:
        return [data_file_name(self.rank, file, self.tag) for file in range(len(self.layout.file_sizes))]


class _Earlier(NamedTuple):
    files: Files
    summing: WriteJob  # once it is done, the snapshot has its CRCs
    objects: bytes


class DuplicateSaves:
    """The saves since `forget`, which all ranks call together whenever the state is sure to have changed."""

    def __init__(self, resources: IoResources) -> None:
        self._resources = resources
        self._earlier: list[_Earlier] = []
        self._has_saved = False  # unlike `_earlier`, the same on all ranks after a failure

    def forget(self) -> None:
        self._earlier, self._has_saved = [], False

    def link(self, save: PendingWrite, ranks: Ranks) -> tuple[LinkJob | None, bool]:
        """Collective. A job on every rank, or on none: then the caller writes, and calls `remember`.

        Also returns whether some rank had begun to link, and has given that up.
        """
        is_first_save, self._has_saved = not self._has_saved, True
        if is_first_save:
            return None, False
        job, error = attempt(functools.partial(self._link_if_same, save))
        doing, is_agreed = f"saving {save.store.path}", False
        try:
            any_writes, any_links = ranks.agree(
                error, job is None, job is not None, doing=doing, timeout=save.store.timeout
            )
            is_agreed = not any_writes
        finally:
            if job and not is_agreed:
                job.discard()
        return (job, False) if is_agreed else (None, bool(any_links))

    def remember(self, save: PendingWrite, job: WriteJob) -> list[WriteJob]:
        """Before the job's snapshot starts. Returns more jobs, which the save must drive with its own."""
        # Checksums run ahead of the disk, so that a repeat need not wait for the write.
        more = (
            [checksum_job(self._beside_writers, job.snapshot, save.target, save.names)]
            if save.asynchronous
            else []
        )
        earlier = _Earlier(Files(save.store, save.names, job), more[0] if more else job, _objects(save))
        self._earlier = [*self._earlier, earlier][-KEPT_SAVES:]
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
            and _is_same_layout(earlier.files.job.snapshot.layout, save.layout)
            and _can_link(earlier.files, save)
        ]
        if not candidates:
            return None
        resources = self._beside_writers if save.asynchronous else self._resources
        snapshot = checksum_now(resources, save.layout, save.sources, save.target, save.names)
        if not resources.config.keep_staging:
            self._beside_writers.release()
        for source, summing, _ in candidates:
            while not (summing.done or summing.error):
                summing.wait(_LOOK_AGAIN_S)
            if summing.done and not source.job.error and summing.snapshot.crcs == snapshot.crcs:
                return _start_linking(source, snapshot, save)
        return None


def _objects(save: PendingWrite) -> bytes:
    """A digest of the pickles, which a snapshot does not checksum. Not a CRC, as they hold their own."""
    digest = hashlib.sha256()
    for frame, source in zip(save.layout.frames, save.sources, strict=True):
        if not frame.crc_at:
            digest.update(source.numpy().data)
    return digest.digest()


def _is_same_layout(one: Layout, other: Layout) -> bool:
    """Frames hold dtypes and shapes. Keys are in `.metadata`, which each save writes for itself."""
    return one is other or (
        one.frames == other.frames and one.places == other.places and one.file_sizes == other.file_sizes
    )


def _can_link(source: Files, save: PendingWrite) -> bool:
    """Tries it, since a link to a file that is still being written comes too late to write instead."""
    if source.job.error:
        return False
    probe = f".link.{files.token()}{files.TEMPORARY_SUFFIX}"

    def link_a_probe() -> bool:
        with contextlib.ExitStack() as cleanup:
            old = source.names[0]
            if not source.job.done:
                old = f".source{probe}"
                source.store.create(old, 0, save.target._replace(backend="buffered")).abandon()
                cleanup.callback(source.store.remove, old)
            cleanup.callback(save.store.remove, probe)
            return save.store.link(probe, source.store, old)

    try:
        if within(save.store.timeout, save.store.path, link_a_probe):
            return True
        say_written_again(save.store.path, f"it takes no hard links from {source.store.path}")
    except FileNotFoundError:  # that checkpoint was deleted or replaced
        pass
    except OSError as error:
        say_written_again(save.store.path, describe(error))
    return False


def _start_linking(source: Files, snapshot: Snapshot, save: PendingWrite) -> LinkJob | None:
    is_written = source.job.done
    job = LinkJob(source, snapshot, save.store, save.names)
    if is_written:  # find out now, while the tensors can still be written instead
        job.wait(None)
    if not job.error:
        return job
    say_written_again(save.store.path, describe(job.error))
    job.discard()
    return None


def say_written_again(path: str, cause: str) -> None:
    warn_once(f"{path} is written in full, though its step was saved before: {cause}", key="link")
