"""Saves `torch.save` files. One with an earlier file's tensors shares that file's blocks, by a reflink.

As in `repeats.py`, only content counts as evidence.
"""

import functools
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from ..engine.checksum_job import checksum_now
from ..engine.resources import shared_resources
from ..errors import describe
from ..format.container import Frame
from ..saving.repeats import KEPT_SAVES, say_written_again
from ..stores import files
from ..timing.clock import Clock
from ..util.threads import within
from .torch_file import TorchFile


class _Earlier(NamedTuple):
    path: str
    status: os.stat_result
    frames: Sequence[Frame]
    crcs: list[int]


class SingleFiles:
    """Compares a save with those since `forget`."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._earlier: list[_Earlier] = []

    def forget(self) -> None:
        self._earlier = []

    def save(self, value: object, path: str) -> None:
        """Durably, or raises `OSError`. The clock gets its figures."""
        started, phases = time.monotonic(), self._clock.phases
        file = TorchFile(value, path, shared_resources(self._clock.config))
        planned = time.monotonic()
        if self._clone(file):
            phases.backend, phases.plan_s = file.target.backend, planned - started
            return
        compared_s, job = time.monotonic() - planned, file.write()
        self._clock.note_sync_job(job, started + compared_s)
        assert file.status
        phases.bytes, phases.stage_s = file.status.st_size, phases.stage_s + compared_s
        earlier = _Earlier(file.path, file.status, file.layout.frames, job.snapshot.crcs)
        self._earlier = [*self._earlier, earlier][-KEPT_SAVES:]

    def _clone(self, file: TorchFile) -> bool:
        """The clone comes first, so that a filesystem without reflinks costs no comparison."""
        phases, crcs, started = self._clock.phases, None, time.monotonic()
        for earlier in self._earlier:
            if earlier.frames != file.layout.frames or crcs not in (None, earlier.crcs):
                continue
            cloning_since = time.monotonic()
            with file.temporary() as temporary:
                if not _clone_to(temporary, earlier, file):
                    continue
                clone_s = time.monotonic() - cloning_since
                try:
                    crcs = crcs or _checksums(file)
                finally:
                    if crcs != earlier.crcs:
                        within(file.store.timeout, file.path, functools.partial(files.remove, temporary))
                if crcs == earlier.crcs:
                    phases.written_at = compared = time.monotonic()
                    file.publish(temporary, crcs)
                    phases.write_s, phases.stage_s = clone_s, compared - started - clone_s
                    phases.commit_s = time.monotonic() - compared
                    return True
        return False


def _checksums(file: TorchFile) -> list[int]:
    return checksum_now(file.resources, file.layout, file.sources, file.target, [file.path]).crcs


def _clone_to(temporary: str, earlier: _Earlier, file: TorchFile) -> bool:
    """Try to make a new file that has all of `earlier` but its ending."""

    def clone() -> bool:
        with open(earlier.path, "rb") as source:
            if files.version(os.fstat(source.fileno())) != files.version(earlier.status):
                return False
            files.clone(source.fileno(), temporary, file.layout.nbytes)
        return True

    try:
        return within(file.store.timeout, file.path, clone, undo=lambda _: files.remove(temporary))
    except FileNotFoundError:  # that checkpoint was deleted
        pass
    except OSError as error:
        say_written_again(file.path, f"it takes no reflink from {earlier.path}: {describe(error)}")
    return False
