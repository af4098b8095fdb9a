"""The JSON file in which Hugging Face's Trainer or NeMo-RL keeps the step. It has no checksum."""

import json

from ...errors import DamagedCheckpointError, describe
from .base import Candidate, CheckpointFormat, CheckRequest, Checkup, DetectedCheckpoint, Problem

JSON_STATE_FILES = ("trainer_state.json", "training_info.json")
_MAX_BYTES = 64 << 20


class _JsonState(CheckpointFormat):
    def detect(self, candidate: Candidate) -> DetectedCheckpoint | None:
        is_state = candidate.entries is None and candidate.name in JSON_STATE_FILES
        return DetectedCheckpoint(self, candidate.data) if is_state else None

    def check(self, checkup: Checkup, request: CheckRequest) -> None:
        try:
            if len(content := request.run.read(request.name, _MAX_BYTES + 1)) > _MAX_BYTES:
                checkup.doubts.append(f"it exceeds the limit of {_MAX_BYTES >> 20} MiB, and was not read")
            else:
                json.loads(content, object_pairs_hook=len)  # which keeps no object in memory
        except (ValueError, RecursionError, DamagedCheckpointError) as error:
            checkup.problems.append(Problem(request.name, None, describe(error)))


JSON_STATE = _JsonState("a JSON file")
