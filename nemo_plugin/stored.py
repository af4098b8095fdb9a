"""What a run's checkpoint directory holds. Runs none of a checkpoint's code, and changes no checkpoint."""

import contextlib
import itertools
import json
import os
import pickletools
import shutil
import zipfile

from megatron_plugin.errors import DamagedCheckpointError
from megatron_plugin.notices import warn_once
from megatron_plugin.runs.checkup import COMMON_FILE, FORMAT_FILE, Checkup, examine, examine_file

WEIGHTS = "weights"
LIGHTNING_STATE = "meta.pt"
_STATE_FILES = (LIGHTNING_STATE, COMMON_FILE, os.path.join(WEIGHTS, COMMON_FILE))
_LEGACY_MAGIC = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"


def check_file(path: str) -> None:
    with open(path, "rb") as file:
        is_legacy = file.read(len(_LEGACY_MAGIC)) == _LEGACY_MAGIC
    checkup = Checkup(unchecked=1) if is_legacy else examine_file(path)
    _raise_first(checkup, path)
    if checkup.unchecked:
        warn_once(f"{path} was written without CRCs, so it is loaded unchecked")


def check_directory(directory: str, *, required: str, contents: bool = False) -> None:
    _raise_first(examine(directory, contents=contents), directory)
    if required not in os.listdir(directory):
        raise DamagedCheckpointError(f"{directory} is damaged: {required} is missing")


def is_zarr(directory: str) -> bool:
    try:
        with open(os.path.join(directory, FORMAT_FILE), "rb") as file:
            return json.load(file)["sharded_backend"] == "zarr"
    except (OSError, ValueError, LookupError, TypeError):  # the load itself says what is wrong
        return False


def saved_step(location: str) -> int | None:
    """The trainer's step. Names need not hold it, and copying a run loses the files' times."""
    for path in (location, *(os.path.join(location, name) for name in _STATE_FILES)):
        if os.path.isfile(path):
            with contextlib.suppress(zipfile.BadZipFile, ValueError, EOFError, NotImplementedError):
                return _find_step(path)
    return None


def finished(directory: str) -> dict[str, int | None]:
    """The checkpoints that NeMo has finished, without links and EMA weights, and their steps.

    The newest comes first, and those whose step can't be read come last.
    """
    found = []
    for entry in os.scandir(directory):
        stem = entry.path.removesuffix(".ckpt")
        if entry.is_symlink() or stem.endswith("-EMA") or os.path.exists(f"{stem}-unfinished"):
            continue
        looks_like_one = stem != entry.path or os.path.isdir(os.path.join(entry.path, WEIGHTS))
        step = saved_step(entry.path) if looks_like_one or entry.is_dir() else None
        if looks_like_one or step is not None:
            found.append((-1 if step is None else step, entry.stat().st_mtime, entry.path, step))
    return {path: step for *_, path, step in sorted(found, reverse=True)}


def preserve(location: str) -> str:
    """Hard-link a checkpoint into a directory that NeMo's rotation does not reach, and return that."""
    directory, name = os.path.split(location)
    aside = f"{directory}-damaged"  # a sibling: NeMo takes every directory inside for a checkpoint
    source, copy = os.path.realpath(location), os.path.join(aside, name)
    os.makedirs(aside, exist_ok=True)
    if os.path.isdir(source):
        shutil.copytree(source, copy, copy_function=_link, dirs_exist_ok=True)
    else:
        _link(source, copy)
    return aside


def _link(source: str, copy: str) -> None:
    """An earlier restart may have linked it already, or another checkpoint of the same name."""
    for name in itertools.chain([copy], (f"{copy}.{number}" for number in itertools.count(1))):
        if not os.path.lexists(name):
            return os.link(source, name)
        if os.path.samefile(source, name):
            return


def _find_step(path: str) -> int | None:
    with zipfile.ZipFile(path) as archive:
        name = next((name for name in archive.namelist() if name.rpartition("/")[2] == "data.pkl"), None)
        if not name:
            return None
        with archive.open(name) as pickled:
            values = (value for code, value, _ in pickletools.genops(pickled) if "PUT" not in code.name)
            step = next((b for a, b in itertools.pairwise(values) if a == "global_step"), None)
    return step if isinstance(step, int) else None


def _raise_first(checkup: Checkup, location: str) -> None:
    if checkup.problems:
        raise DamagedCheckpointError(f"{location} is damaged: {checkup.problems[0]}")
