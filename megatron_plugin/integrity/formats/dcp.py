"""PyTorch's DCP directory, with the files that Megatron, Bridge and Lightning put into it."""

import contextlib
import functools
import json
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ...errors import DamagedCheckpointError, LoadError, describe
from ...format import run_config
from ...format.archive import compare_shape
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
from ...format.trackers import STATE_TRACKER
from ...stores.base import DELETING, Entry, Input, Store
from .base import Candidate, CheckpointFormat, CheckRequest, Checkup, DetectedCheckpoint, Problem, digest

STATE_FILES = (COMMON_FILE, TRAIN_STATE, LIGHTNING_STATE)
# Megatron and NeMo copy these directories into a checkpoint. They hold no training state.
ASSETS = ("tokenizer", "context")
# Megatron and Bridge write these after the shards' commit.
_LATE_FILES = (TRAIN_STATE, RUN_CONFIG)
_BESIDE_SHARDS = {*STATE_FILES, *ASSETS, FORMAT_FILE, INTEGRITY_FILE, RUN_CONFIG, f"{METADATA}.tmp"}
_NO_LIGHTNING_STATE = Problem(LIGHTNING_STATE, None, "Lightning's state is missing")
_EMPTY_LEVELS = 3
_MAX_FORMAT_FILE_BYTES = 1 << 20
_THREADS = 8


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
        _examine_shards(checkup, index, request.contents)
        checkup.problems += _run_config_problems(found)
        missing = [] if checkup.problems else _missing_late_files(request.run, found, index)
        checkup.problems += [
            Problem(file, None, f"{found.data.path_of(file)} is missing") for file in missing
        ]
        checkup.late_files_missing = len(missing)

    def fingerprint(self, found: DetectedCheckpoint) -> str:
        return digest(found.data, METADATA)

    def looks_unfinished(self, checkup: Checkup) -> bool:
        if METADATA not in checkup.found.names or checkup.problems == [_NO_LIGHTNING_STATE]:
            return True
        return 0 < checkup.late_files_missing == len(checkup.problems)


DCP = _Dcp("a DCP directory")


class _Item(NamedTuple):
    key: str | None
    extent: Extent
    shape: tuple[int, ...] | None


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


def _examine_shards(checkup: Checkup, index: Index, contents: bool) -> None:
    store = checkup.found.data
    items = [
        _Item(key, chunk.extent, chunk.sizes)
        for key, entry in index.tensors.items()
        for chunk in entry.chunks.values()
    ]
    items += [_Item(key, extent, None) for key, extent in index.objects.items()]
    items += [_Item(None, Extent(name, 0, 0), None) for name in STATE_FILES if name in checkup.found.names]
    by_file: dict[str, list[_Item]] = {}
    for item in items:
        by_file.setdefault(item.extent.file, []).append(item)

    with ThreadPoolExecutor(_THREADS) as threads:
        for name, in_file in by_file.items():
            try:
                to_read = _within_file(checkup, in_file, store.size(name), contents)
                file = store.open(name) if to_read else None
            except DamagedCheckpointError as error:
                checkup.problems += [Problem(name, item.key, str(error)) for item in in_file]
                continue
            if not file:
                continue
            with contextlib.closing(file):
                # Retention checks structure while the interpreter exits, when a pool takes no more work.
                outcomes = (threads.map if contents else map)(functools.partial(_check, file), to_read)
                try:
                    for outcome in outcomes:
                        if isinstance(outcome, Problem):
                            checkup.problems.append(outcome)
                        checkup.unchecked += outcome is False
                except BaseException:
                    threads.shutdown(cancel_futures=True)
                    raise


def _within_file(checkup: Checkup, items: list[_Item], size: int, contents: bool) -> list[_Item]:
    """Notes the items that lie past the file's end, and returns those to read."""
    to_read = []
    for item in sorted(items, key=lambda item: item.extent):
        if (end := item.extent.offset + item.extent.length) > size:
            reason = f"the file is truncated: it has {size} of {end} bytes"
            checkup.problems.append(Problem(item.extent.file, item.key, reason))
        elif item.key is None:
            to_read.append(item._replace(extent=Extent(item.extent.file, 0, size)))
        elif contents or item.key == COMMON_KEY:  # Megatron reads that one itself, unchecked
            to_read.append(item)
    return to_read


def _check(file: Input, item: _Item) -> Problem | bool:
    """The problem, or whether there was a CRC to check."""
    if item.extent.transformed:
        return False
    try:
        archive = file.archive(item.extent.offset, item.extent.length)
        archive.check()
        if item.shape is not None and (raw := archive.raw_tensor()):
            compare_shape(raw.shape, item.shape)
    except DamagedCheckpointError as error:
        return Problem(item.extent.file, item.key, str(error))
    return archive.has_crcs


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
