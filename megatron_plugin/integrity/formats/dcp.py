"""PyTorch's DCP directory, with the files that Megatron, Bridge and Lightning put into it."""

import contextlib
import functools
import json
from collections.abc import Collection, Iterator, Mapping, Sequence

import torch

from ...engine.reader import CheckedReader, Request
from ...errors import DamagedCheckpointError, LoadError, describe
from ...format import run_config
from ...format.index import Extent, Index, parse_abridged, parse_index
from ...format.metadata import DATA_SUFFIX, METADATA
from ...format.names import (
    ARGUMENTS_PREFIX,
    COMMON_FILE,
    COMMON_KEY,
    FORMAT_FILE,
    INTEGRITY_FILE,
    LIGHTNING_PREFIX,
    LIGHTNING_STATE,
    RUN_CONFIG,
    TRAIN_STATE,
)
from ...format.padding import padding_of
from ...format.trackers import STATE_TRACKER
from ...stores.base import DELETING, Entry, Store
from ...stores.files import TEMPORARY_SUFFIX
from ..scan import Scan, blocks_of, requests_by_file, threads_for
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

STATE_FILES = (COMMON_FILE, TRAIN_STATE, LIGHTNING_STATE)
# Megatron and NeMo copy these directories into a checkpoint. They hold no training state.
ASSETS = ("tokenizer", "context")
# Megatron and Bridge write these after the shards' commit.
_LATE_FILES = (TRAIN_STATE, RUN_CONFIG)
_BESIDE_SHARDS = {*STATE_FILES, *ASSETS, FORMAT_FILE, INTEGRITY_FILE, RUN_CONFIG, f"{METADATA}.tmp"}
_NO_LIGHTNING_STATE = Problem(LIGHTNING_STATE, None, "Lightning's state is missing")
_EMPTY_LEVELS = 3
_MAX_FORMAT_FILE_BYTES = 1 << 20


class _Dcp(CheckpointFormat):
    def detect(self, candidate: Candidate) -> DetectedCheckpoint | None:
        """A directory that is empty, or has only what a killed save leaves, counts too."""
        _, _, store, entries = candidate
        if entries is None:
            return None
        is_dcp = holds_shards(entries) or DELETING in entries or _has_only_leftovers(store, entries)
        return DetectedCheckpoint(self, store, entries) if is_dcp else None

    def check(self, checkup: Checkup, request: CheckRequest) -> None:
        found, untrusted = checkup.found, request.untrusted
        try:
            parse = parse_abridged if request.brief else functools.partial(parse_index, untrusted=untrusted)
            checkup.index = index = parse(found.data.read_metadata(), found.data.path_of(METADATA))
        except DamagedCheckpointError as error:
            checkup.problems.append(Problem(METADATA, None, str(error)))
            return
        checkup.problems += _format_problems(found, index, is_nemos=request.name.endswith(".ckpt"))
        checkup.problems += _stored_items(found.data, index)[1]
        _check_state(checkup, index)
        if request.contents:
            checkup.check_values(ValuesRequest())
        checkup.problems += _run_config_problems(found)
        missing = [] if checkup.problems else _missing_late_files(request.run, found, index)
        checkup.problems += [
            Problem(file, None, f"{found.data.path_of(file)} is missing") for file in missing
        ]
        checkup.late_files_missing = len(missing)

    def read_values(self, checkup: Checkup, request: ValuesRequest) -> ValueFindings:
        if not (index := checkup.index):
            return ValueFindings()
        store = checkup.found.data
        files, problems = _stored_items(store, index)
        blocks = [
            block
            for number, (size, items) in enumerate(files)
            if items and request.is_mine(store.path_of(items[0].extent.file), number)
            for block in blocks_of([item for item in items if item.key != COMMON_KEY], size)
        ]
        padding = functools.cache(lambda key: padding_of(key, index.tensors[key]))

        def owners(item: Request, dtype: torch.dtype | None) -> list[tuple[str, torch.dtype]]:
            return [(item.key, dtype)] if dtype and item.extent not in padding(item.key) else []

        with threads_for(store, request) as threads:
            values = Scan(threads, store, owners=owners if request.finite else None).run(
                blocks, request.progress
            )
        values.problems += problems
        return values

    def covered(self, found: DetectedCheckpoint) -> Sequence[str]:
        return STATE_FILES

    def is_evident(self, found: DetectedCheckpoint) -> bool:
        """A save may be killed before its first shard."""
        has_begun = any(name == COMMON_FILE or name.endswith(TEMPORARY_SUFFIX) for name in found.names)
        return has_begun or holds_shards(found.names)

    def shows_that_save_ended(self, found: DetectedCheckpoint, directory: Store) -> bool:
        """Lightning writes its state last. NeMo keeps a marker until its save has ended."""
        is_nemos = found.data.path != directory.path and directory.exists("context")
        return METADATA not in found.names and (is_nemos or LIGHTNING_STATE in found.names)

    def fingerprint(self, found: DetectedCheckpoint) -> str:
        return digest(found.data, METADATA)

    def looks_unfinished(self, checkup: Checkup) -> bool:
        if METADATA not in checkup.found.names or checkup.problems == [_NO_LIGHTNING_STATE]:
            return True
        return 0 < checkup.late_files_missing == len(checkup.problems)


DCP = _Dcp("a DCP directory")


def holds_shards(names: Collection[str]) -> bool:
    return (
        METADATA in names
        or any(name.endswith(DATA_SUFFIX) for name in names)
        or (FORMAT_FILE in names and COMMON_FILE in names)
    )


def backend_of(store: Store) -> object:
    content = store.read(FORMAT_FILE, _MAX_FORMAT_FILE_BYTES)
    try:
        return json.loads(content)["sharded_backend"]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise DamagedCheckpointError(describe(error)) from error


def _has_only_leftovers(store: Store, entries: Mapping[str, Entry]) -> bool:
    others = {n: entry for n, entry in entries.items() if n not in _BESIDE_SHARDS and "fast-ckpt" not in n}
    return _are_empty_directories(store, others, _EMPTY_LEVELS)


def _are_empty_directories(store: Store, entries: Mapping[str, Entry], levels: int) -> bool:
    if not all(levels and entry.is_directory and not entry.is_link for entry in entries.values()):
        return False
    children = (store.child(name) for name in entries)
    return all(_are_empty_directories(child, child.entries() or {}, levels - 1) for child in children)


def _stored_items(store: Store, index: Index) -> tuple[list[tuple[int, list[Request]]], list[Problem]]:
    """Return each file's size with the items that it holds, and a problem for each other item."""
    files, problems = list[tuple[int, list[Request]]](), []
    for name, items in requests_by_file(index).items():
        try:
            files.append((size := store.size(name), []))
        except DamagedCheckpointError as error:
            problems += [Problem(name, item.key, str(error)) for item in items]
            continue
        for item in items:
            if (end := item.extent.offset + item.extent.length) > size:
                problems.append(
                    Problem(name, item.key, f"the file is truncated: it has {size} of {end} bytes")
                )
            else:
                files[-1][1].append(item)
    return files, problems


def _check_state(checkup: Checkup, index: Index) -> None:
    """Check what the frameworks read themselves, unchecked.

    This starts no thread, because retention checks structure while the interpreter exits.
    """
    store, common = checkup.found.data, index.objects.get(COMMON_KEY)
    items: list[tuple[str | None, str]] = [
        (None, name) for name in STATE_FILES if name in checkup.found.names
    ]
    if common and common.transformed:
        checkup.unchecked += 1
    elif common and not any(problem.key == COMMON_KEY for problem in checkup.problems):
        items.append((COMMON_KEY, common.file))
    for key, name in items:
        try:
            with contextlib.closing(store.open(name)) as file:
                item = Request(name, common if key and common else Extent(name, 0, file.size), None)
                checkup.unchecked += not CheckedReader(store).check_alone(file, item).has_crcs
        except DamagedCheckpointError as error:
            checkup.problems.append(Problem(name, key, str(error)))


def _format_problems(found: DetectedCheckpoint, index: Index, *, is_nemos: bool) -> Iterator[Problem]:
    has_common = COMMON_KEY in index.objects or COMMON_FILE in found.names
    if not has_common and FORMAT_FILE not in found.names:  # plain DCP
        is_lightnings = is_nemos and any(key.startswith(LIGHTNING_PREFIX) for key in index.tensors)
        if is_lightnings and LIGHTNING_STATE not in found.names:
            yield _NO_LIGHTNING_STATE
        return
    if not has_common:
        yield Problem(COMMON_FILE, None, "Megatron's common state is missing")
    try:
        if backend_of(found.data) != "torch_dist":
            yield Problem(FORMAT_FILE, None, "it does not say torch_dist")
    except DamagedCheckpointError as error:
        yield Problem(FORMAT_FILE, None, str(error))


def _run_config_problems(found: DetectedCheckpoint) -> Iterator[Problem]:
    """Megatron can't resume from a checkpoint whose `run_config.yaml` does not parse."""
    if RUN_CONFIG not in found.names:
        return
    try:
        reason = run_config.why_unparsable(found.data.read(RUN_CONFIG, run_config.MAX_BYTES))
    except DamagedCheckpointError as error:
        reason = str(error)
    if reason:
        yield Problem(RUN_CONFIG, None, f"it is damaged: {reason}")


def _missing_late_files(run: Store, found: DetectedCheckpoint, index: Index) -> list[str]:
    """Only some releases write them, so they are expected where the run shows that its trainer does."""
    missing = [name for name in _LATE_FILES if name not in found.names]
    if not missing or not run.exists(STATE_TRACKER):
        return []
    if RUN_CONFIG in found.names and b"megatron.bridge" in found.data.read(RUN_CONFIG, run_config.MAX_BYTES):
        return missing
    if TRAIN_STATE in missing and _holds_arguments(found, index):
        return []  # an older Megatron saved it, and a newer one resumes from its arguments
    siblings = (name for name in run.entries() or () if name.startswith("iter_"))
    return missing if any(_has_late_files(run, name) for name in siblings) else []


def _has_late_files(run: Store, name: str) -> bool:
    try:
        return all(run.exists(f"{name}/{file}") for file in _LATE_FILES)
    except LoadError:  # says nothing about the checkpoint that is being examined
        return False


def _holds_arguments(found: DetectedCheckpoint, index: Index) -> bool:
    extent = index.objects.get(COMMON_KEY)
    if not extent and COMMON_FILE not in found.names:
        return any(key.startswith(ARGUMENTS_PREFIX) for key in index.objects)
    with contextlib.closing(found.data.open(extent.file if extent else COMMON_FILE)) as file:
        content = file.read(extent.offset, extent.length) if extent else file.read(0, file.size)
    return b"Namespace" in bytes(content)
