"""The parts and small files of a step that a manifest commits."""

import functools
import uuid

from ..errors import DamagedCheckpointError, SaveError, describe
from ..format.manifest import (
    MAX_SMALL_FILE_BYTES,
    STEP_MANIFEST,
    StepManifest,
    check_member_name,
    seal,
    size_and_crc,
)
from ..integrity.formats.step import part_fingerprint
from ..runs.versions import begin_version
from .step import Step


class StepMembers:
    """Make it as the step begins, and call `gather` as it ends. All ranks take part in both."""

    def __init__(self, step: Step) -> None:
        self._step, self._doing = step, f"saving {step.path}"
        self._parts: list[str] = []
        self._files: dict[str, bytes] = {}
        if not step.is_local:
            assert step.directory.catalog
            begin = functools.partial(begin_version, step.directory.catalog, step.timed.step)
            step.timed.path = step.timed.ranks.on_first(begin, doing=self._doing)
        # A local step's own commit follows, and copies the manifest like any other small file.
        step.timed.commits.insert(0, self._commit)

    def add_part(self, name: str) -> None:
        """Call it before the part's save, so that the step can't be committed if that fails."""
        self._check_is_new(name)
        self._parts.append(name)

    def add_file(self, name: str, content: bytes) -> None:
        self._check_is_new(name)
        if (view := memoryview(content)).nbytes > MAX_SMALL_FILE_BYTES:
            limit = f"the limit of {MAX_SMALL_FILE_BYTES >> 20} MiB"
            raise ValueError(f"{name} has {view.nbytes} bytes, and exceeds {limit}. Save it as a tensor")
        self._files[name] = view.tobytes()

    def gather(self) -> None:
        """Send the small files to the first rank, on the thread that may make collectives."""
        ranks = self._step.timed.ranks
        of_each_rank = ranks.gather_to_first(self._files)

        def merge() -> None:
            if error := self._step.timed.error:  # The loop has caught it and gone on.
                raise SaveError(f"a save in this step failed: {describe(error)}")
            for rank, files in enumerate(of_each_rank):
                for name, content in files.items():
                    if self._files.setdefault(name, content) != content:
                        raise SaveError(f"rank {rank} has written {name} with other bytes than another rank")
            # A checkpoint of nothing would take the place of one that a resume needs.
            if ranks.is_first and not (self._parts or self._files):
                raise SaveError("nothing was saved in this step")

        ranks.on_each(merge, doing=self._doing)

    def _check_is_new(self, name: str) -> None:
        check_member_name(name)
        if name in self._parts or name in self._files:
            raise ValueError(f"{self._step.path} already has {name}: give each save in a step its own name")

    def _commit(self) -> None:
        ranks = self._step.timed.ranks
        ranks.on_each(lambda: self._write() if ranks.is_first else None, doing=self._doing)

    def _write(self) -> None:
        store, timed = self._step.store, self._step.timed
        for name, content in self._files.items():
            store.write(name, content)
        try:
            parts = {name: part_fingerprint(store, name) for name in self._parts}
            if not self._step.is_local:
                store.size(STEP_MANIFEST)
        except DamagedCheckpointError as error:
            raise SaveError(f"{error}: a save in this step failed, or another job removed it") from None
        files = {name: size_and_crc(content) for name, content in self._files.items()}
        manifest = StepManifest(timed.step, parts, files, {}, uuid.uuid4().hex)
        store.write(STEP_MANIFEST, seal(manifest._asdict()))
        if not parts:  # Or a part's commit has made the directory's own name durable.
            store.sync()
        timed.watch.phases.bytes += sum(map(len, self._files.values()))
