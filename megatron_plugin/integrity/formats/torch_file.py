"""One `torch.save` or safetensors file, and what the formats that are made of several such files share."""

import collections
import contextlib
from collections.abc import Sequence

import torch

from ...engine.reader import Request
from ...errors import DamagedCheckpointError, LoadError, describe
from ...format import safetensors
from ...format.index import Extent
from ...stores.base import Input
from ..block_threads import BlockThreads
from ..file_tensors import FileTensor, file_tensors
from ..scan import Scan, blocks_of, threads_for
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

TORCH_SUFFIXES = (".ckpt", ".pt", ".pth")
TENSOR_SUFFIXES = (*TORCH_SUFFIXES, ".bin", safetensors.SUFFIX)
_ZIP_MAGIC = b"PK\x03\x04"
_PRE_ZIP_MAGIC = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_FIRST_MEMBERS = (b"/data.pkl", b"/byteorder")  # of torch's zip, and of ours
_HEAD_BYTES = 512  # enough for the name of a zip's first member


class TorchFiles(CheckpointFormat):
    """A subclass says in `files` which files make up a checkpoint."""

    def files(self, candidate: Candidate) -> Sequence[str]:
        return ()

    def detect(self, candidate: Candidate) -> DetectedCheckpoint | None:
        if not (files := self.files(candidate)):
            return None
        first = next((name for name in files if not name.endswith(safetensors.SUFFIX)), None)
        is_old = first and _head(candidate, first).startswith(_PRE_ZIP_MAGIC)
        return DetectedCheckpoint(
            _PRE_ZIP if is_old else self, candidate.data, candidate.entries or {}, files
        )

    def check(self, checkup: Checkup, request: CheckRequest) -> None:
        for name in checkup.found.torch_files:
            try:
                with contextlib.closing(checkup.found.data.open(name)) as file:
                    _list_items(file, name)
            except DamagedCheckpointError as error:
                checkup.problems.append(Problem(name, None, str(error)))
        if request.contents:
            checkup.check_values(ValuesRequest())

    def read_values(self, checkup: Checkup, request: ValuesRequest) -> ValueFindings:
        found, values = checkup.found, ValueFindings()
        with threads_for(found.data, request) as threads:
            for number, name in enumerate(found.torch_files):
                if request.is_mine(found.data.path_of(name), number):
                    read_tensor_file(threads, found, name, request, values)
        return values

    def fingerprint(self, found: DetectedCheckpoint) -> str:
        return digest(found.data, found.torch_files[0])


class _TorchFile(TorchFiles):
    def files(self, candidate: Candidate) -> Sequence[str]:
        if candidate.entries is not None:
            return ()
        if candidate.name.endswith(TORCH_SUFFIXES):
            return [candidate.name]
        head = _head(candidate, candidate.name)  # Hugging Face calls such files .bin and .pkl
        is_torchs = head.startswith(_PRE_ZIP_MAGIC) or (
            head.startswith(_ZIP_MAGIC) and any(name in head for name in _FIRST_MEMBERS)
        )
        return [candidate.name] if is_torchs else ()


class _SafetensorsFile(TorchFiles):
    def files(self, candidate: Candidate) -> Sequence[str]:
        is_one = candidate.entries is None and candidate.name.endswith(safetensors.SUFFIX)
        return [candidate.name] if is_one else ()


TORCH_FILE = _TorchFile("a torch.save file")
SAFETENSORS_FILE = _SafetensorsFile("a safetensors file")
_PRE_ZIP = TorchFiles("in torch's old format without CRCs", is_checkable=False)


def is_zip(path: str) -> bool:
    with open(path, "rb") as file:
        return file.read(len(_ZIP_MAGIC)) == _ZIP_MAGIC


def holds_tensors(name: str) -> bool:
    return name.endswith(TENSOR_SUFFIXES)


def tensors_in(file: Input, name: str) -> dict[str, FileTensor]:
    """A bad pickle may raise anything. In a safetensors file, each tensor is a member of its own."""
    if not name.endswith(safetensors.SUFFIX):
        return file_tensors(file.archive(0, file.size))
    stored = safetensors.read_header(file.read, file.size).items()
    return {key: FileTensor(tensor.dtype, tensor.shape, key) for key, tensor in stored if tensor.dtype}


def read_tensor_file(
    threads: BlockThreads, found: DetectedCheckpoint, name: str, request: ValuesRequest, values: ValueFindings
) -> None:
    """Add to `values`. What is found in a storage counts for all tensors that are views of it."""
    tensors = {}
    try:
        with contextlib.closing(found.data.open(name)) as file:
            items = _list_items(file, name)
            try:
                tensors = tensors_in(file, name)
            except LoadError:
                raise
            except Exception as error:  # The members' own names will do, and the CRCs tell of damage.
                if request.finite:
                    values.opaque[name] = f"its tensors can't be listed ({describe(error)[:200]})"
    except DamagedCheckpointError as error:
        values.problems.append(Problem(name, None, str(error)))
        return
    if any(item.crc is None for item in items):
        values.unchecked += 1
        values.unchecked_files.append(name)
        if not request.finite:
            return
    owners = collections.defaultdict[str, list[tuple[str, torch.dtype]]](list)
    for key in sorted(tensors):
        owners[tensors[key].member].append((key, tensors[key].dtype))
    scan = Scan(threads, found.data, owners=(lambda item, _: owners[item.key]) if request.finite else None)
    in_file = scan.run(list(blocks_of(items, file.size)), request.progress)
    values.nbytes += in_file.nbytes
    for problem in in_file.problems:
        values.problems += [problem._replace(key=key) for key, _ in owners[str(problem.key)]] or [problem]
    prefix = f"{name}:" if found.names else ""  # The keys repeat from one of several files to the next.
    for key, nans in in_file.nans.items():
        # Lightning's callbacks start their best scores at infinity.
        if nans or tensors[key].shape or not key.startswith("callbacks."):
            values.nans[prefix + key], values.infinities[prefix + key] = nans, in_file.infinities[key]


def _list_items(file: Input, name: str) -> list[Request]:
    """In the file's order. It raises if the file's structure is damaged."""
    items: list[tuple[str, int, int, int | None]]
    if name.endswith(safetensors.SUFFIX):
        stored = safetensors.read_header(file.read, file.size).items()
        items = [(key, tensor.offset, tensor.nbytes, None) for key, tensor in stored]
    else:
        archive = file.archive(0, file.size)
        records = sorted(archive.records.items(), key=lambda item: item[1])
        items = [(key, at, nbytes, crc if archive.has_crcs else None) for key, (at, nbytes, crc) in records]
    return [
        Request(key, Extent(name, at, nbytes), None, is_archive=False, crc=crc)
        for key, at, nbytes, crc in items
    ]


def _head(candidate: Candidate, name: str) -> bytes:
    try:
        return candidate.data.read(name, _HEAD_BYTES)
    except DamagedCheckpointError:  # the check says what is wrong
        return b""
