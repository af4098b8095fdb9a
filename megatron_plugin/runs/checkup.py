"""Whether a checkpoint on storage is whole. Runs none of its code, and needs no framework."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import yaml

from ..errors import DamagedCheckpointError, LoadError, describe
from ..format.index import Extent, Index
from ..format.metadata import METADATA
from ..stores import files
from ..stores.input_file import InputFile, file_size, read_index

# What Megatron and NeMo put in a checkpoint beside DCP's own files.
FORMAT_FILE = "metadata.json"
COMMON_FILE = "common.pt"
COMMON_KEY = "common_state/shard_0_1"
_TORCH_FILES = (COMMON_FILE, "train_state.pt", "meta.pt")
_RUN_CONFIG = "run_config.yaml"
_THREADS = 8


class Problem(NamedTuple):
    file: str
    key: str | None  # the tensor or object, where the damage belongs to one
    reason: str

    def __str__(self) -> str:
        return f"{self.key} in {self.file}: {self.reason}" if self.key else f"{self.file}: {self.reason}"


@dataclass
class Checkup:
    index: Index | None = None  # None if `.metadata` is unusable, and for a single file
    problems: list[Problem] = field(default_factory=list)
    unchecked: int = 0  # items without a CRC


class _Item(NamedTuple):
    key: str | None
    extent: Extent
    shape: tuple[int, ...] | None


def examine(
    directory: str,
    *,
    contents: bool,
    untrusted: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Checkup:
    """Check a DCP directory's structure and small files, and with `contents` every shard's CRC.

    Damage is returned. An I/O error says nothing about the checkpoint, and raises `LoadError`.
    `progress` gets bytes done and bytes in all.
    """
    checkup = Checkup()
    try:
        checkup.index = index = read_index(directory, untrusted=untrusted)
    except DamagedCheckpointError as error:
        checkup.problems.append(Problem(METADATA, None, str(error)))
        return checkup
    checkup.problems += _format_problems(directory, index)

    items = [
        _Item(key, chunk.extent, chunk.sizes)
        for key, entry in index.tensors.items()
        for chunk in entry.chunks.values()
    ]
    items += [_Item(key, extent, None) for key, extent in index.objects.items()]
    for name in _TORCH_FILES:
        if files.exists(os.path.join(directory, name)):
            items.append(_Item(None, Extent(name, 0, 0), None))
    by_file: dict[str, list[_Item]] = {}
    for item in items:
        by_file.setdefault(item.extent.file, []).append(item)

    done, total = 0, sum(item.extent.length for item in items)
    with ThreadPoolExecutor(_THREADS) as threads:
        for name, in_file in by_file.items():
            try:
                size = file_size(directory, name)
            except DamagedCheckpointError as error:
                checkup.problems += [Problem(name, item.key, str(error)) for item in in_file]
                continue
            to_read = []
            for item in sorted(in_file, key=lambda item: item.extent):
                if (end := item.extent.offset + item.extent.length) > size:
                    reason = f"the file is truncated: it has {size} of {end} bytes"
                    checkup.problems.append(Problem(name, item.key, reason))
                elif item.key is None:
                    to_read.append(item._replace(extent=Extent(name, 0, size)))
                elif contents or item.key == COMMON_KEY:  # Megatron reads that one itself, unchecked
                    to_read.append(item)
            if not to_read:
                continue
            with contextlib.closing(InputFile(directory, name)) as file:
                # Retention checks structure while the interpreter exits, when a pool takes no more work.
                outcomes = (threads.map if contents else map)(functools.partial(_check, file), to_read)
                try:
                    for item, outcome in zip(to_read, outcomes, strict=True):
                        _note(checkup, outcome)
                        done = min(total, done + item.extent.length)
                        progress(done, total)
                except BaseException:
                    threads.shutdown(cancel_futures=True)
                    raise
    return checkup


def examine_file(path: str, *, contents: bool = True) -> Checkup:
    """The same for one `torch.save` file, such as a Lightning `.ckpt`."""
    checkup, (directory, name) = Checkup(), os.path.split(path)
    try:
        with contextlib.closing(InputFile(directory, name)) as file:
            if contents:
                _note(checkup, _check(file, _Item(None, Extent(name, 0, file.size), None)))
            else:
                file.archive(0, file.size)
    except DamagedCheckpointError as error:
        checkup.problems.append(Problem(name, None, str(error)))
    return checkup


def run_config_problems(directory: str, *, untrusted: bool = False) -> list[Problem]:
    """Megatron can't resume from a checkpoint whose `run_config.yaml` does not parse."""
    path = os.path.join(directory, _RUN_CONFIG)
    if not os.path.isfile(path):
        return []
    # Deep nesting would overflow the C parser's stack.
    loader = yaml.SafeLoader if untrusted else getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        with open(path, "rb") as file:
            parsed = yaml.compose(file, Loader=loader)
    except OSError as error:
        raise LoadError(f"cannot read {path}: {describe(error)}") from error
    except (yaml.YAMLError, RecursionError):
        parsed = None
    return [] if isinstance(parsed, yaml.MappingNode) else [Problem(_RUN_CONFIG, None, "it is damaged")]


def _note(checkup: Checkup, outcome: Problem | bool) -> None:
    if isinstance(outcome, Problem):
        checkup.problems.append(outcome)
    elif not outcome:
        checkup.unchecked += 1


def _check(file: InputFile, item: _Item) -> Problem | bool:
    """The problem, or whether there was a CRC to check."""
    if item.extent.transformed:
        return False
    try:
        archive = file.archive(item.extent.offset, item.extent.length)
        archive.check()
        raw = archive.raw_tensor() if item.shape is not None else None
        if raw and raw.shape != item.shape:
            raise DamagedCheckpointError(f"it has shape {raw.shape}, but .metadata says {item.shape}")
    except DamagedCheckpointError as error:
        return Problem(item.extent.file, item.key, str(error))
    return archive.has_crcs


def _format_problems(directory: str, index: Index) -> Iterator[Problem]:
    path = os.path.join(directory, FORMAT_FILE)
    has_common = COMMON_KEY in index.objects or files.exists(os.path.join(directory, COMMON_FILE))
    if not has_common and not files.exists(path):
        return  # plain DCP
    if not has_common:
        yield Problem(COMMON_FILE, None, "Megatron's common state is missing")
    try:
        file_size(directory, FORMAT_FILE)
        with open(path, "rb") as file:
            if json.loads(file.read(1 << 20))["sharded_backend"] != "torch_dist":
                yield Problem(FORMAT_FILE, None, "it does not say torch_dist")
    except OSError as error:
        raise LoadError(f"cannot read {path}: {describe(error)}") from error
    except (DamagedCheckpointError, ValueError, LookupError, TypeError, RecursionError) as error:
        yield Problem(FORMAT_FILE, None, describe(error))
