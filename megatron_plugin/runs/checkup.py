"""The one answer to "is it whole?". Runs none of a checkpoint's code, and needs no framework."""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import yaml

from ..errors import DamagedCheckpointError, LoadError
from ..format.archive import compare_shape
from ..format.index import Extent, Index, parse_abridged, parse_index
from ..format.metadata import METADATA
from ..format.names import (
    ARGUMENTS_PREFIX,
    COMMON_FILE,
    COMMON_KEY,
    FORMAT_FILE,
    LIGHTNING_PREFIX,
    LIGHTNING_STATE,
    RUN_CONFIG,
    TRAIN_STATE,
)
from ..format.trackers import STATE_TRACKER
from ..stores.base import Input, Store
from .file_tensors import damaged_values
from .kinds import Found, Kind, backend_of, find

_TORCH_FILES = (COMMON_FILE, TRAIN_STATE, LIGHTNING_STATE)
# Megatron and Bridge write these after the shards' commit.
_LATE_FILES = (TRAIN_STATE, RUN_CONFIG)
_MAX_RUN_CONFIG_BYTES = 16 << 20
_THREADS = 8


class Problem(NamedTuple):
    file: str
    key: str | None  # the tensor or object, where the damage belongs to one
    reason: str

    def __str__(self) -> str:
        return f"{self.key} in {self.file}: {self.reason}" if self.key else f"{self.file}: {self.reason}"


@dataclass
class Checkup:
    found: Found
    index: Index | None = None  # None if `.metadata` is unusable, and for `torch.save` files
    problems: list[Problem] = field(default_factory=list)
    unchecked: int = 0  # items without a CRC
    late_files_missing: int = 0  # how many of the problems

    @property
    def looks_unfinished(self) -> bool:
        """Whether all that is wrong is what a save that was killed would leave."""
        never_committed = self.found.kind is Kind.SHARDS and METADATA not in self.found.names
        return never_committed or 0 < self.late_files_missing == len(self.problems)

    def flaw(self, *, weights_only: bool = False) -> str | None:
        """Why it can't be loaded. A checkpoint in a format that we can't check is left to its framework."""
        if self.problems and not (weights_only and self.late_files_missing == len(self.problems)):
            return str(self.problems[0])
        return (
            f"NeMo's marker {self.found.marker} says that it is not finished" if self.found.marker else None
        )


class _Item(NamedTuple):
    key: str | None
    extent: Extent
    shape: tuple[int, ...] | None


def examine(
    run: Store,
    name: str,
    *,
    contents: bool = False,
    untrusted: bool = False,
    brief: bool = False,
) -> Checkup:
    """Check the structure and the small files of the checkpoint `name`, and with `contents` every CRC.

    Damage is returned. An I/O error says nothing about the checkpoint, and raises `LoadError`.
    A `brief` check of the structure has the same verdict, at a cost per file rather than per shard. Its
    index is abridged, so its problems name one item of each damaged file.
    """
    assert not (brief and (contents or untrusted))
    checkup = Checkup(found := find(run, name))
    if found.kind is Kind.MISSING:
        checkup.problems.append(Problem(name, None, "it is missing"))
    elif found.kind is Kind.TORCH_FILES:
        for file in found.torch_files:
            _examine_file(checkup, file, contents)
    elif found.kind is Kind.SHARDS:
        try:
            parse = parse_abridged if brief else functools.partial(parse_index, untrusted=untrusted)
            checkup.index = parse(found.data.read_metadata(), found.data.path_of(METADATA))
        except DamagedCheckpointError as error:
            checkup.problems.append(Problem(METADATA, None, str(error)))
            return checkup
        checkup.problems += _format_problems(found, checkup.index, is_nemos=name.endswith(".ckpt"))
        _examine_shards(checkup, checkup.index, contents)
        checkup.problems += _run_config_problems(found, untrusted)
        missing = [] if checkup.problems else _missing_late_files(run, found, checkup.index)
        checkup.problems += [
            Problem(file, None, f"{found.data.path_of(file)} is missing") for file in missing
        ]
        checkup.late_files_missing = len(missing)
    return checkup


def _examine_file(checkup: Checkup, name: str, contents: bool) -> None:
    try:
        with contextlib.closing(checkup.found.data.open(name)) as file:
            archive = file.archive(0, file.size)
            checkup.unchecked += contents and not archive.has_crcs
            if contents and archive.has_crcs:
                checkup.problems += [Problem(name, *found) for found in damaged_values(file, archive)]
    except DamagedCheckpointError as error:
        checkup.problems.append(Problem(name, None, str(error)))


def _examine_shards(checkup: Checkup, index: Index, contents: bool) -> None:
    store = checkup.found.data
    items = [
        _Item(key, chunk.extent, chunk.sizes)
        for key, entry in index.tensors.items()
        for chunk in entry.chunks.values()
    ]
    items += [_Item(key, extent, None) for key, extent in index.objects.items()]
    items += [_Item(None, Extent(name, 0, 0), None) for name in _TORCH_FILES if name in checkup.found.names]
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


def _format_problems(found: Found, index: Index, *, is_nemos: bool) -> Iterator[Problem]:
    has_common = COMMON_KEY in index.objects or COMMON_FILE in found.names
    if not has_common and FORMAT_FILE not in found.names:  # plain DCP
        is_lightnings = is_nemos and any(key.startswith(LIGHTNING_PREFIX) for key in index.tensors)
        if is_lightnings and LIGHTNING_STATE not in found.names:
            yield Problem(LIGHTNING_STATE, None, "Lightning's state is missing")
        return
    if not has_common:
        yield Problem(COMMON_FILE, None, "Megatron's common state is missing")
    try:
        if backend_of(found.data) != "torch_dist":
            yield Problem(FORMAT_FILE, None, "it does not say torch_dist")
    except DamagedCheckpointError as error:
        yield Problem(FORMAT_FILE, None, str(error))


def _run_config_problems(found: Found, untrusted: bool) -> Iterator[Problem]:
    """Megatron can't resume from a checkpoint whose `run_config.yaml` does not parse."""
    if RUN_CONFIG not in found.names:
        return
    # Deep nesting would overflow the C parser's stack.
    loader = yaml.SafeLoader if untrusted else getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        parsed = yaml.compose(found.data.read(RUN_CONFIG, _MAX_RUN_CONFIG_BYTES), Loader=loader)
    except (yaml.YAMLError, RecursionError, DamagedCheckpointError):
        parsed = None
    if not isinstance(parsed, yaml.MappingNode):
        yield Problem(RUN_CONFIG, None, "it is damaged")


def _missing_late_files(run: Store, found: Found, index: Index) -> list[str]:
    """Only some releases write them, so they are expected where the run shows that its trainer does."""
    missing = [name for name in _LATE_FILES if name not in found.names]
    if not missing or not run.exists(STATE_TRACKER):
        return []
    if RUN_CONFIG in found.names and b"megatron.bridge" in found.data.read(RUN_CONFIG, _MAX_RUN_CONFIG_BYTES):
        return missing
    if TRAIN_STATE in missing and _holds_arguments(found, index):
        return []  # an older Megatron saved it, and a newer one resumes from its arguments
    siblings = (name for name in run.entries() or () if name.startswith("iter_"))
    return missing * any(_has_late_files(run, name) for name in siblings)


def _has_late_files(run: Store, name: str) -> bool:
    try:
        return all(run.exists(f"{name}/{file}") for file in _LATE_FILES)
    except LoadError:  # says nothing about the checkpoint that is being examined
        return False


def _holds_arguments(found: Found, index: Index) -> bool:
    extent = index.objects.get(COMMON_KEY)
    if not extent and COMMON_FILE not in found.names:
        return any(key.startswith(ARGUMENTS_PREFIX) for key in index.objects)
    with contextlib.closing(found.data.open(extent.file if extent else COMMON_FILE)) as file:
        content = file.read(extent.offset, extent.length) if extent else file.read(0, file.size)
    return b"Namespace" in bytes(content)
