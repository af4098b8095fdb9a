"""One tag of a DeepSpeed run that has no manifest, because DeepSpeed saved it by itself."""

import contextlib
import re
from collections.abc import Sequence

from ...errors import DamagedCheckpointError
from ..file_tensors import number_after
from .base import Candidate, CheckRequest, Checkup, Problem
from .torch_file import TorchFiles

_MODEL, _OPTIMIZER = "model_states.pt", "_optim_states.pt"
_OF_A_RANK = re.compile(r"((?:bf16_)?zero_pp_rank_)([0-9]{1,6})(_mp_rank_.*)")


class _DeepSpeed(TorchFiles):
    def files(self, candidate: Candidate) -> Sequence[str]:
        return sorted(name for name in candidate.entries or () if name.endswith((_MODEL, _OPTIMIZER)))

    def check(self, checkup: Checkup, request: CheckRequest) -> None:
        super().check(checkup, request)
        found = checkup.found
        if not (model := next((name for name in found.torch_files if name.endswith(f"_{_MODEL}")), None)):
            checkup.problems.append(Problem(f"mp_rank_00_{_MODEL}", None, "it is missing"))
            return
        size = 0
        with (
            contextlib.suppress(DamagedCheckpointError, ValueError),
            contextlib.closing(found.data.open(model)) as file,
        ):
            size = number_after(file, "dp_world_size") or 0
        # Without shared storage, each node holds only its own ranks' files, and DeepSpeed resumes from them.
        for before, after in sorted(
            {(m[1], m[3]) for m in map(_OF_A_RANK.fullmatch, found.torch_files) if m}
        ):
            expected = (f"{before}{rank}{after}" for rank in range(size))
            if missing := next((name for name in expected if name not in found.names), None):
                checkup.doubts.append(f"it has no {missing}, although {size} ranks saved it")


DEEPSPEED = _DeepSpeed("made of DeepSpeed's torch.save files")
