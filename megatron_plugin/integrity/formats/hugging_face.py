"""A checkpoint of Hugging Face's Trainer that has no manifest, because the Trainer saved it by itself."""

import json
import re
from collections.abc import Sequence

from ...errors import DamagedCheckpointError, describe
from ...format import safetensors
from .base import Candidate, CheckRequest, Checkup, DetectedCheckpoint, Problem, digest
from .json_state import JSON_STATE
from .torch_file import TorchFiles

STATE_FILE = "trainer_state.json"  # The Trainer writes it last.
_ARGUMENTS, _OPTIMIZER, _SCHEDULER = "training_args.bin", "optimizer.pt", "scheduler.pt"
_FSDP_SHARDS = "pytorch_model_fsdp_0"  # With it, the Trainer saves no arguments.
_INDEX = f"model{safetensors.SUFFIX}.index.json"
_STEP = re.compile("checkpoint-[0-9]+")
# These come before the arguments. The safetensors library writes under a hidden name.
_WRITTEN_FIRST = re.compile(r".*\.(json|md|txt|jinja|model|safetensors)|\.tmp.*")
_WEIGHTS = re.compile(r".*\.safetensors|(pytorch|adapter)_model.*\.bin")
_TENSOR_FILE = re.compile(
    rf"{_WEIGHTS.pattern}|(optimizer|scheduler|scaler)\.(pt|bin)|rng_state(_[0-9]+)?\.pth|training_args\.bin"
)
_MAX_INDEX_BYTES = 64 << 20


class _HuggingFace(TorchFiles):
    def detect(self, candidate: Candidate) -> DetectedCheckpoint | None:
        names = candidate.entries or {}
        is_step = _STEP.fullmatch(candidate.name)
        was_killed_early = is_step and names and all(map(_WRITTEN_FIRST.fullmatch, names))
        # `save_model` leaves the arguments in the run's own directory too.
        is_run = any(map(_STEP.fullmatch, names))
        has_arguments = _ARGUMENTS in names and not is_run and (is_step or _SCHEDULER in names)
        has_fsdps_shards = _FSDP_SHARDS in names and (STATE_FILE in names or _SCHEDULER in names)
        if not (was_killed_early or has_arguments or has_fsdps_shards):
            return None
        return super().detect(candidate) or DetectedCheckpoint(self, candidate.data, names)

    def files(self, candidate: Candidate) -> Sequence[str]:
        return sorted(filter(_TENSOR_FILE.fullmatch, candidate.entries or ()))

    def check(self, checkup: Checkup, request: CheckRequest) -> None:
        super().check(checkup, request)
        found = checkup.found
        JSON_STATE.check(checkup, request._replace(run=found.data, name=STATE_FILE))
        checkup.problems += [Problem(name, None, "it is missing") for name in _missing_shards(checkup)]
        if self.inner(found):  # DeepSpeed, FSDP and several adapters save into subdirectories.
            return
        if not any(map(_WEIGHTS.fullmatch, found.names)):
            checkup.problems.append(Problem(f"model{safetensors.SUFFIX}", None, "it is missing"))
        if _SCHEDULER in found.names and not found.names.keys() & {_OPTIMIZER, "optimizer.bin"}:
            checkup.doubts.append(f"it has no {_OPTIMIZER}, so the Trainer would start the optimizer anew")

    def covered(self, found: DetectedCheckpoint) -> Sequence[str]:
        return [*found.torch_files, STATE_FILE]

    def inner(self, found: DetectedCheckpoint) -> Sequence[str]:
        return [name for name, entry in found.names.items() if entry.is_directory and not entry.is_link]

    def fingerprint(self, found: DetectedCheckpoint) -> str:
        return digest(found.data, STATE_FILE)

    def looks_unfinished(self, checkup: Checkup) -> bool:
        names = checkup.found.names
        return STATE_FILE not in names or not checkup.found.data.size(STATE_FILE)


HUGGING_FACE = _HuggingFace("a checkpoint of Hugging Face's Trainer")


def _missing_shards(checkup: Checkup) -> list[str]:
    found = checkup.found
    if _INDEX not in found.names:
        return []
    try:
        shards = set(json.loads(found.data.read(_INDEX, _MAX_INDEX_BYTES))["weight_map"].values())
        return sorted(map(str, shards - found.names.keys()))
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
        DamagedCheckpointError,
    ) as error:
        checkup.problems.append(Problem(_INDEX, None, describe(error)))
        return []
