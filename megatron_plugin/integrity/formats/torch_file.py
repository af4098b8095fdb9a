"""One `torch.save` file, and what the formats that are made of several such files share."""

import collections
import contextlib
from collections.abc import Sequence

import torch

from ...engine.reader import Request
from ...errors import DamagedCheckpointError, LoadError, describe
from ...format.index import Extent
from ..block_threads import BlockThreads
from ..file_tensors import file_tensors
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
_ZIP_MAGIC = b"PK\x03\x04"
_PRE_ZIP_MAGIC = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_HEAD_BYTES = 512  # enough for the name of a zip's first member


class TorchFiles(CheckpointFormat):
    """A subclass says in `files` which files make up a checkpoint."""

    def files(self, candidate: Candidate) -> Sequence[str]:
        return ()

    def detect(self, candidate: Candidate) -> DetectedCheckpoint | None:
        if not (files := self.files(candidate)):
            return None
        is_old = _head(candidate, files[0]).startswith(_PRE_ZIP_MAGIC)
        return DetectedCheckpoint(
            _PRE_ZIP if is_old else self, candidate.data, candidate.entries or {}, files
        )

    def check(self, checkup: Checkup, request: CheckRequest) -> None:
        for name in checkup.found.torch_files:
            try:
                with contextlib.closing(checkup.found.data.open(name)) as file:
                    file.archive(0, file.size)
            except DamagedCheckpointError as error:
                checkup.problems.append(Problem(name, None, str(error)))
        if request.contents:
            checkup.check_values(ValuesRequest())

    def read_values(self, checkup: Checkup, request: ValuesRequest) -> ValueFindings:
        found, values = checkup.found, ValueFindings()
        with threads_for(found.data, request) as threads:
            for name in found.torch_files:
                try:
                    _read_file(threads, found, name, request, values)
                except DamagedCheckpointError as error:
                    values.problems.append(Problem(name, None, str(error)))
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
        is_torchs = head.startswith(_PRE_ZIP_MAGIC) or (head.startswith(_ZIP_MAGIC) and b"/data.pkl" in head)
        return [candidate.name] if is_torchs else ()


TORCH_FILE = _TorchFile("a torch.save file")
_PRE_ZIP = TorchFiles("in torch's old format without CRCs", is_checkable=False)


def _read_file(
    threads: BlockThreads, found: DetectedCheckpoint, name: str, request: ValuesRequest, values: ValueFindings
) -> None:
    """Add to `values`. What is found in a storage counts for all tensors that are views of it."""
    with contextlib.closing(found.data.open(name)) as file:
        archive, tensors = file.archive(0, file.size), {}
        try:
            tensors = file_tensors(archive)
        except LoadError:
            raise
        except Exception as error:  # The members' own names will do, and the CRCs tell of damage.
            if request.finite:
                values.opaque[name] = f"its tensors can't be listed ({describe(error)[:200]})"
    owners = collections.defaultdict[str, list[tuple[str, torch.dtype]]](list)
    for key in sorted(tensors):
        owners[tensors[key].member].append((key, tensors[key].dtype))
    members = [
        Request(
            member, Extent(name, at, nbytes), None, is_archive=False, crc=crc if archive.has_crcs else None
        )
        for member, (at, nbytes, crc) in sorted(archive.records.items(), key=lambda item: item[1])
    ]
    scan = Scan(threads, found.data, owners=(lambda item, _: owners[item.key]) if request.finite else None)
    in_file = scan.run(list(blocks_of(members, file.size)), request.progress)
    values.unchecked += not archive.has_crcs
    for problem in in_file.problems:
        values.problems += [problem._replace(key=key) for key, _ in owners[str(problem.key)]] or [problem]
    prefix = f"{name}:" if found.names else ""  # The keys repeat from one of several files to the next.
    for key, nans in in_file.nans.items():
        # Lightning's callbacks start their best scores at infinity.
        if nans or tensors[key].shape or not key.startswith("callbacks."):
            values.nans[prefix + key], values.infinities[prefix + key] = nans, in_file.infinities[key]


def _head(candidate: Candidate, name: str) -> bytes:
    try:
        return candidate.data.read(name, _HEAD_BYTES)
    except DamagedCheckpointError:  # the check says what is wrong
        return b""
