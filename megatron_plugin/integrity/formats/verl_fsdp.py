"""One role of a verl FSDP checkpoint: up to three `torch.save` files from each rank."""

import collections
import re
from collections.abc import Sequence

from .base import Candidate, CheckRequest, Checkup, DetectedCheckpoint, Problem
from .torch_file import TorchFiles

_PARTS = ("model", "optim", "extra_state")
_FILE = re.compile(rf"({'|'.join(_PARTS)})_world_size_([1-9][0-9]{{0,5}})_rank_([0-9]{{1,6}})\.pt")
_LAST_FILE = "fsdp_config.json"  # rank 0 writes it after its own three
# verl keeps a tokenizer there, and weights that only an export needs.
_EXPORTS = ("huggingface", "lora_adapter")


class _VerlFsdp(TorchFiles):
    def files(self, candidate: Candidate) -> Sequence[str]:
        return sorted(filter(_FILE.fullmatch, candidate.entries or ()))

    def check(self, checkup: Checkup, request: CheckRequest) -> None:
        """The names tell the world size, so a missing rank shows."""
        super().check(checkup, request)
        ranks = collections.defaultdict[tuple[str, int], set[int]](set)
        for match in filter(None, map(_FILE.fullmatch, checkup.found.torch_files)):
            ranks[match[1], int(match[2])].add(int(match[3]))
        for (part, size), present in ranks.items():
            if missing := size - sum(rank < size for rank in present):
                first = next(rank for rank in range(size) if rank not in present)
                reason = "it is missing" + (f", as are {missing - 1} more ranks'" if missing > 1 else "")
                checkup.problems.append(Problem(f"{part}_world_size_{size}_rank_{first}.pt", None, reason))
        for part in sorted(set(_PARTS) - {part for part, _ in ranks}):
            checkup.doubts.append(f"it has no {part} files, which verl loads unless it is told otherwise")

    def covered(self, found: DetectedCheckpoint) -> Sequence[str]:
        return [*found.torch_files, *_EXPORTS]

    def looks_unfinished(self, checkup: Checkup) -> bool:
        return bool(checkup.problems) and _LAST_FILE not in checkup.found.names


VERL_FSDP = _VerlFsdp("made of verl's torch.save files")
