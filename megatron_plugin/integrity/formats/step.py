"""A directory with a step manifest: DCP subdirectories and small files that were committed as one."""

import functools
from collections.abc import Callable

from ...errors import DamagedCheckpointError
from ...format.manifest import (
    MAX_MANIFEST_BYTES,
    MAX_SMALL_FILE_BYTES,
    STEP_MANIFEST,
    StepManifest,
    size_and_crc,
)
from ...format.metadata import METADATA
from ...stores.base import DELETING, Store
from .base import Candidate, CheckpointFormat, CheckRequest, Checkup, DetectedCheckpoint, Problem, digest
from .dcp import DCP

STEP_FINGERPRINT_PREFIX = "step-"
_NOT_COMMITTED = Problem(STEP_MANIFEST, None, "it is empty, as before the step's commit")


class _Step(CheckpointFormat):
    def detect(self, candidate: Candidate) -> DetectedCheckpoint | None:
        entries = candidate.entries or {}
        is_step = STEP_MANIFEST in entries and DELETING not in entries
        return DetectedCheckpoint(self, candidate.data, entries) if is_step else None

    def check(self, checkup: Checkup, request: CheckRequest) -> None:
        store = checkup.found.data
        try:
            manifest = read_step_manifest(store)
        except DamagedCheckpointError as error:
            checkup.problems.append(Problem(STEP_MANIFEST, None, str(error)))
            return
        if not manifest:
            checkup.problems.append(_NOT_COMMITTED)
            return
        checks: dict[str, Callable[[], object]] = {
            name: functools.partial(read_small_file, store, manifest, name) for name in manifest.files
        }
        for name, mark in manifest.parts.items():
            part = Checkup(DetectedCheckpoint(DCP, store.child(name), store.child(name).entries() or {}))
            DCP.check(part, request._replace(run=store, name=name))
            checkup.problems += [problem._replace(file=f"{name}/{problem.file}") for problem in part.problems]
            checkup.unchecked += part.unchecked
            if not part.problems:
                checks[f"{name}/{METADATA}"] = functools.partial(_check_is_this_save, store, name, mark)
        for name, check in checks.items():
            try:
                check()
            except DamagedCheckpointError as error:
                checkup.problems.append(Problem(name, None, str(error)))

    def fingerprint(self, found: DetectedCheckpoint) -> str | None:
        is_committed = found.data.size(STEP_MANIFEST) > 0
        return STEP_FINGERPRINT_PREFIX + digest(found.data, STEP_MANIFEST) if is_committed else None

    def looks_unfinished(self, checkup: Checkup) -> bool:
        return checkup.problems == [_NOT_COMMITTED]


STEP = _Step("a step with a manifest")


def read_step_manifest(store: Store) -> StepManifest | None:
    """Return None if the step has not been committed."""
    content = store.read(STEP_MANIFEST, MAX_MANIFEST_BYTES)
    return StepManifest.parse(content) if content else None


def read_small_file(store: Store, manifest: StepManifest, name: str) -> bytes:
    content = store.read(name, MAX_SMALL_FILE_BYTES + 1)
    if size_and_crc(content) != manifest.files[name]:
        raise DamagedCheckpointError(f"{store.path_of(name)} does not have the size and CRC that were saved")
    return content


def part_fingerprint(store: Store, name: str) -> str:
    return digest(store, f"{name}/{METADATA}")


def _check_is_this_save(store: Store, name: str, mark: str) -> None:
    if part_fingerprint(store, name) != mark:
        raise DamagedCheckpointError(f"{store.path_of(name)} is not the save that this step committed")
