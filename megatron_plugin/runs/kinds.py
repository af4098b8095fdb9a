"""Tells what kind of checkpoint a file or directory is, and one save of it from another."""

import enum
import json
import os
from collections.abc import Collection, Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from ..errors import DamagedCheckpointError, describe
from ..format.metadata import DATA_SUFFIX, METADATA
from ..format.names import COMMON_FILE, FORMAT_FILE, LEGACY_RANK_PREFIX, NEMO_MARKER, NEMO_WEIGHTS
from ..paths import is_url
from ..stores import Store, store_at

_PRE_ZIP_MAGIC = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_MAX_FORMAT_FILE_BYTES = 1 << 20
# Holds our `.metadata`'s CRC, stock's `save_id`, or the CRCs of a zip's last members.
_FINGERPRINT_BYTES = 4096


class Kind(enum.Enum):
    MISSING = "missing"
    SHARDS = "a DCP directory"
    TORCH_FILES = "made of torch.save files"
    ZARR = "in Megatron's zarr format"
    PRE_ZIP = "in torch's old format without CRCs"

    @property
    def is_checkable(self) -> bool:
        return self not in (Kind.ZARR, Kind.PRE_ZIP)


class Found(NamedTuple):
    kind: Kind
    data: Store  # the directory that holds, or should hold, `.metadata` or `torch_files`
    names: Collection[str] = ()  # what is in `data`, unless the checkpoint is one file
    torch_files: Sequence[str] = ()
    marker: str | None = None  # NeMo's sign that its save, or its deletion, has not ended


def find(run: Store, name: str) -> Found:
    store, marker = run.child(name), _marker(run, name)
    if (entries := store.entries()) is None:
        return _torch_files(
            Found(Kind.TORCH_FILES, run, (), [name], marker) if run.exists(name) else None, run
        )
    if not holds_shards(entries) and NEMO_WEIGHTS in entries and entries[NEMO_WEIGHTS].is_directory:
        entries = (store := store.child(NEMO_WEIGHTS)).entries() or {}
    if not holds_shards(entries):
        folders = sorted(folder for folder in entries if folder.startswith(LEGACY_RANK_PREFIX))
        files = [f"{f}/{file}" for f in folders for file in sorted(store.child(f).entries() or ())]
        if files := [file for file in files if file.endswith(".pt")]:
            return _torch_files(Found(Kind.TORCH_FILES, store, entries, files, marker), run)
    is_zarr = METADATA not in entries and FORMAT_FILE in entries and says_zarr(store)
    return Found(Kind.ZARR if is_zarr else Kind.SHARDS, store, entries, (), marker)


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


def fingerprint(run: Store, name: str) -> str | None:
    """Differs from save to save, and survives a copy. None for one that was never committed."""
    try:
        return _digest(run, f"{name}/{METADATA}")  # spares a listing of every rank's files
    except DamagedCheckpointError:
        found = find(run, name)
    file = next(iter(found.torch_files), COMMON_FILE if found.kind is Kind.ZARR else METADATA)
    try:
        return None if found.kind is Kind.MISSING else _digest(found.data, file)
    except DamagedCheckpointError:
        return None


def _digest(store: Store, name: str) -> str:
    return f"{crc32(store.read(name, _FINGERPRINT_BYTES, tail=True)):08x}"


def _torch_files(found: Found | None, run: Store) -> Found:
    if not found:
        return Found(Kind.MISSING, run)
    try:
        is_old = found.data.read(found.torch_files[0], len(_PRE_ZIP_MAGIC)) == _PRE_ZIP_MAGIC
    except DamagedCheckpointError:  # the check says what is wrong
        return found
    return found._replace(kind=Kind.PRE_ZIP) if is_old else found


def says_zarr(store: Store) -> bool:
    try:
        return backend_of(store) == "zarr"
    except DamagedCheckpointError:
        return False


def _marker(run: Store, name: str) -> str | None:
    folder, name = os.path.split(run.path_of(name).removesuffix("/."))
    if name == NEMO_WEIGHTS:
        folder, name = os.path.split(folder)
    if os.path.basename(folder).startswith(LEGACY_RANK_PREFIX):
        folder = os.path.dirname(folder)
    marker = name.removesuffix(".ckpt").removesuffix("-EMA") + NEMO_MARKER
    fits = len(os.fsencode(marker)) <= 255
    holder = store_at(folder, run.timeout) if fits and folder.count("/") > is_url(folder) else None
    return marker if holder and holder.exists(marker) else None
