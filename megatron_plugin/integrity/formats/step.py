"""A directory with a step manifest: DCP subdirectories and files that were committed as one."""

import functools
from collections.abc import Callable, Iterable, Sequence

from ...engine.reader import Request
from ...errors import DamagedCheckpointError
from ...format.index import Extent
from ...format.manifest import (
    MAX_MANIFEST_BYTES,
    MAX_SMALL_FILE_BYTES,
    STEP_MANIFEST,
    MemberFile,
    StepManifest,
    size_and_crc,
)
from ...format.metadata import METADATA
from ...stores.base import DELETING, Store
from ..scan import FileBlock, Scan, blocks_of, threads_for
from .base import (
    Candidate,
    CheckpointFormat,
    CheckRequest,
    Checkup,
    DetectedCheckpoint,
    Problem,
    ValueFindings,
    ValuesRequest,
    digest,
)
from .dcp import DCP
from .torch_file import holds_tensors, read_tensor_file

STEP_FINGERPRINT_PREFIX = "step-"
_NOT_COMMITTED = Problem(STEP_MANIFEST, None, "it is empty, as before the step's commit")


class _Step(CheckpointFormat):
    def detect(self, candidate: Candidate) -> DetectedCheckpoint | None:
        entries = candidate.entries or {}
        is_step = STEP_MANIFEST in entries and DELETING not in entries
        return DetectedCheckpoint(self, candidate.data, entries) if is_step else None

    def tensor_files(self, found: DetectedCheckpoint) -> Sequence[str]:
        return list(filter(holds_tensors, self.covered(found)))

    def covered(self, found: DetectedCheckpoint) -> Sequence[str]:
        manifest = _usable_manifest(found.data)
        return list(manifest.members) if manifest else ()

    def inner(self, found: DetectedCheckpoint) -> Sequence[str]:
        manifest = _usable_manifest(found.data)
        return list(manifest.parts) if manifest else ()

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
        checks |= {
            name: functools.partial(_check_size, store, name, member.size)
            for name, member in manifest.members.items()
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
        if request.contents:
            checkup.check_values(ValuesRequest())

    def read_values(self, checkup: Checkup, request: ValuesRequest) -> ValueFindings:
        found, flawed = checkup.found, {problem.file for problem in checkup.problems}
        try:
            manifest = read_step_manifest(found.data)
        except DamagedCheckpointError as error:
            return ValueFindings([Problem(STEP_MANIFEST, None, str(error))])
        members = {
            name: member
            for name, member in (manifest.members if manifest else {}).items()
            if name not in flawed and request.is_mine(found.data.path_of(name), member.rank)
        }
        if not members:
            return ValueFindings()
        with threads_for(found.data, request) as threads:
            blocks = [block for name, member in members.items() for block in _blocks(name, member)]
            values = Scan(threads, found.data).run(blocks, request.progress)
            values.problems = [
                Problem(file, None, reason + _advice(file)) for file, _, reason in values.problems
            ]
            for name in filter(holds_tensors, members if request.finite else ()):
                read_tensor_file(threads, found, name, request, in_file := ValueFindings())
                values.opaque |= in_file.opaque
                if in_file.problems:
                    values.opaque[name] = in_file.problems[0].reason
                values.nans.update(in_file.nans)
                values.infinities.update(in_file.infinities)
        return values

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


def _usable_manifest(store: Store) -> StepManifest | None:
    try:
        return read_step_manifest(store)
    except DamagedCheckpointError:  # The check of the structure says so.
        return None


def _blocks(name: str, member: MemberFile) -> Iterable[FileBlock]:
    whole = Request(name, Extent(name, 0, member.size), None, is_archive=False, crc=member.crc)
    return blocks_of([whole], member.size)


def _advice(name: str) -> str:
    return f" (if you have edited it, delete the step's {STEP_MANIFEST})" if name.endswith(".json") else ""


def _check_size(store: Store, name: str, saved: int) -> None:
    if (size := store.size(name)) != saved:
        raise DamagedCheckpointError(f"it has {size} bytes, but {saved} were saved{_advice(name)}")


def _check_is_this_save(store: Store, name: str, mark: str) -> None:
    if part_fingerprint(store, name) != mark:
        raise DamagedCheckpointError(f"{store.path_of(name)} is not the save that this step committed")
