"""Megatron's legacy format: a directory of `torch.save` files for each model-parallel rank."""

from collections.abc import Sequence

from ...format.names import LEGACY_RANK_PREFIX
from .base import Candidate
from .torch_file import TorchFiles


class _MegatronLegacy(TorchFiles):
    def files(self, candidate: Candidate) -> Sequence[str]:
        folders = sorted(name for name in candidate.entries or () if name.startswith(LEGACY_RANK_PREFIX))
        return [
            f"{folder}/{file}"
            for folder in folders
            for file in sorted(candidate.data.child(folder).entries() or ())
            if file.endswith(".pt")
        ]


MEGATRON_LEGACY = _MegatronLegacy(
    "made of torch.save files",
    caveat="Megatron's legacy format lists no files, so a missing rank would not show",
)
