"""Compares a state with the `torch.save` or safetensors files that hold it."""

import collections
import contextlib
import itertools
import mmap
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from zlib_ng.zlib_ng import crc32, crc32_combine

from ..format import safetensors, tensors
from ..format.archive import Archive, Record
from ..format.container import contiguous_strides
from ..format.layout import PAGE
from ..format.manifest import STEP_MANIFEST
from ..integrity.block_threads import BLOCK_BYTES
from ..integrity.file_values import TensorView
from ..integrity.formats.step import read_step_manifest
from ..integrity.inert_pickle import FileTensor, load_inert
from ..integrity.values import Span
from ..local.manifest import read_manifest
from ..stores.base import Store
from ..stores.node import NodeStore
from ..util.paths import parent_and_name
from .checksums import Threads, crcs_of
from .findings import Findings, Problem
from .parts import Load
from .values import is_plain, leaves

_WHOLE: tensors.Box = ((), ())  # A file's tensor is held wholly or not at all, and so counts as one element.
_MAX_PADDING_BYTES = 1 << 20


class _Run(NamedTuple):
    """The bytes of a storage that a live tensor stands for."""

    start: int
    nbytes: int
    crc: int


@dataclass
class TorchFilePart:
    """The zip has a CRC for each storage, so a tensor is read only if that can't show that it is as saved."""

    path: str
    state: Any
    sections: Collection[str] | None = None  # Only these keys of the file's outermost dict are compared.
    prefix: str = ""

    def compare(self, load: Load, findings: Findings) -> None:
        folder, name = parent_and_name(self.path)
        store = load.store(folder)
        threads = Threads(load.resources, store.storage())
        archive, root = threads.result(threads.submit(_open_zip, store, name))
        saved, live = self._named(root), self._named(self.state)
        findings.compare_values(_plain(live), _plain(saved))
        stored = {key: value for key, value in saved.items() if isinstance(value, FileTensor)}
        pairs = _pair(live, stored, findings)

        def saved_crc(key: str) -> tuple[int, int]:
            layout, record = stored[key], archive.records[stored[key].member]
            view = TensorView(key, layout, store, name, record.offset, record.nbytes)
            if archive.has_crcs and view.nbytes == record.nbytes and _is_dense(layout):
                return record.crc, 0
            return _read_crc(view), view.nbytes

        crcs = dict(zip(pairs, crcs_of(list(pairs.values()), threads), strict=True))
        runs = collections.defaultdict[str, set[_Run]](set)
        for key, tensor in pairs.items():
            if _is_dense(layout := stored[key]):
                runs[layout.member].add(_Run(layout.offset * layout.dtype.itemsize, tensor.nbytes, crcs[key]))

        def is_proved(member: str) -> bool:
            return archive.has_crcs and _add_up(runs[member], archive.records[member], store, name)

        proved = set(itertools.compress(runs, threads.map(is_proved, list(runs))))
        keys = [key for key in pairs if not (stored[key].member in proved and _is_dense(stored[key]))]
        _compare(keys, [crcs[key] for key in keys], saved_crc, threads, findings)

    def _named(self, state: Any) -> dict[str, Any]:
        if self.sections is not None:
            state = {key: state[key] for key in self.sections if key in state}
        return {self.prefix + name: value for name, value in leaves(state)}


@dataclass
class SafetensorsPart:
    """The manifest has one CRC for each file. A file is read only if the live tensors don't add up to it."""

    directory: str
    names: list[str]  # The files share the tensors.
    state: Mapping[str, Any]

    def compare(self, load: Load, findings: Findings) -> None:
        store = load.store(self.directory)
        threads = Threads(load.resources, store.storage())
        saved = _crcs_of_files(store)
        headers = threads.map(lambda name: _read_header(store, name), self.names)
        views = {key: view for _, views in headers for key, view in views.items()}
        pairs = _pair(self.state, {key: view.layout for key, view in views.items()}, findings)
        crcs = dict(zip(pairs, crcs_of(list(pairs.values()), threads), strict=True))
        for name, (crc, own) in zip(self.names, headers, strict=True):
            for key, view in own.items():
                crc = crc32_combine(crc, crcs.get(key, 0), view.nbytes)
            if crc != saved.get(name):
                keys = [key for key in own if key in pairs]
                live = [crcs[key] for key in keys]
                _compare(
                    keys, live, lambda key: (_read_crc(views[key]), views[key].nbytes), threads, findings
                )


def _crcs_of_files(store: Store) -> Mapping[str, int]:
    """A step of the local tier has a manifest of its own kind, and the trainer's own steps have none."""
    if store.exists(STEP_MANIFEST) and (manifest := read_step_manifest(store)):
        return {name: member.crc for name, member in manifest.members.items()}
    local = read_manifest(store) if isinstance(store, NodeStore) else None
    return local.small_files if local else {}


def _pair(
    live: Mapping[str, Any], stored: Mapping[str, FileTensor], findings: Findings
) -> dict[str, torch.Tensor]:
    """Note what is missing or of another type, and return the live tensors that are left to compare."""
    findings.unsaved.update(k for k, v in live.items() if isinstance(v, torch.Tensor) and k not in stored)
    pairs = {}
    for key, layout in stored.items():
        findings.saved[key], findings.held[key] = 1, {_WHOLE}
        if not isinstance(data := live.get(key), torch.Tensor):
            findings.note(key, Problem.MISSING)
            continue
        data = (data.to_local() if isinstance(data, DTensor) else data).detach()
        if data.is_meta or tensors.kind_of(data) is not tensors.Kind.PLAIN:
            findings.skipped.add(key)
        elif (data.dtype, data.shape) != (layout.dtype, layout.shape):
            detail = f"is {data.dtype} {list(data.shape)}, was {layout.dtype} {list(layout.shape)}"
            findings.note(key, Problem.OTHER_TYPE, detail)
        else:
            pairs[key] = tensors.plain(data)
    return pairs


def _compare(
    keys: Collection[str],
    live: list[int],
    saved_crc: Callable[[str], tuple[int, int]],
    threads: Threads,
    findings: Findings,
) -> None:
    """`saved_crc` also tells how many bytes it has read."""
    for key, ours, (theirs, nbytes) in zip(keys, live, threads.map(saved_crc, list(keys)), strict=True):
        findings.bytes_read += nbytes
        if ours != theirs:
            findings.note(key, Problem.DIFFERS)


def _add_up(runs: set[_Run], storage: Record, store: Store, name: str) -> bool:
    """Whether these runs and the padding between them have the storage's CRC. DeepSpeed saves such views."""
    if storage.nbytes - sum(run.nbytes for run in runs) > _MAX_PADDING_BYTES:
        return False
    total = end = 0
    for start, nbytes, crc in [*sorted(runs), _Run(storage.nbytes, 0, 0)]:
        if start < end:
            return False
        if start > end:
            with contextlib.closing(store.open(name, uncached=True)) as file:
                total = crc32(file.read(storage.offset + end, start - end), total)
        total, end = crc32_combine(total, crc, nbytes), start + nbytes
    return total == storage.crc


def _plain(named: Mapping[str, Any]) -> dict[str, object]:
    return {name: value for name, value in named.items() if is_plain(value)}


def _is_dense(layout: FileTensor) -> bool:
    steps = zip(layout.shape, layout.strides, contiguous_strides(layout.shape), strict=True)
    is_contiguous = all(size == 1 or found == dense for size, found, dense in steps)
    return is_contiguous and not (layout.is_conjugate or layout.is_negative)


def _open_zip(store: Store, name: str) -> tuple[Archive, object]:
    with contextlib.closing(store.open(name, uncached=True)) as file:
        archive = Archive(file.read, file.size)
        return archive, load_inert(archive)[0]


def _read_header(store: Store, name: str) -> tuple[int, dict[str, TensorView]]:
    """Return the CRC of all that precedes the values, and the tensors in the file's order."""
    with contextlib.closing(store.open(name, uncached=True)) as file:
        stored = safetensors.read_header(file.read, file.size)
        head = file.read(0, min((tensor.offset for tensor in stored.values()), default=file.size))
    views = {}
    for key, (dtype, shape, offset, nbytes) in stored.items():
        dtype, shape = (dtype, shape) if dtype else (torch.uint8, (nbytes,))
        layout = FileTensor(dtype, shape, key, 0, contiguous_strides(shape))
        views[key] = TensorView(key, layout, store, name, offset, nbytes)
    return crc32(head), views


def _read_crc(view: TensorView) -> int:
    size = view.dtype.itemsize
    target, memory = bytearray(min(view.nbytes, BLOCK_BYTES)), mmap.mmap(-1, BLOCK_BYTES + 2 * PAGE)
    crc, step = 0, BLOCK_BYTES // size
    with contextlib.closing(view.store.open(view.file)) as file:
        for start in range(0, view.count, step):
            stop = min(view.count, start + step)
            view.read(file, Span(view, start, stop, 0), memoryview(target), memoryview(memory))
            crc = crc32(memoryview(target)[: (stop - start) * size], crc)
    return crc
