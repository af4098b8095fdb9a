"""One `torch.save` file, and what the formats that are made of several such files share."""

import contextlib
from collections.abc import Sequence

from ...errors import DamagedCheckpointError
from ..file_tensors import damaged_values
from .base import Candidate, CheckpointFormat, CheckRequest, Checkup, DetectedCheckpoint, Problem, digest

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
                    archive = file.archive(0, file.size)
                    checkup.unchecked += request.contents and not archive.has_crcs
                    if request.contents and archive.has_crcs:
                        checkup.problems += [Problem(name, *found) for found in damaged_values(file, archive)]
            except DamagedCheckpointError as error:
                checkup.problems.append(Problem(name, None, str(error)))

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


def _head(candidate: Candidate, name: str) -> bytes:
    try:
        return candidate.data.read(name, _HEAD_BYTES)
    except DamagedCheckpointError:  # the check says what is wrong
        return b""
