"""What a run's shared directory says about the line of training that the nodes hold."""

import json
from typing import NamedTuple

from ..errors import DamagedCheckpointError
from ..stores import Store

TOKEN_FILE = "fast_ckpt_local_token"
LINE_FILE = "fast_ckpt_local_line.json"
_MAX_LINE_BYTES = 1 << 20

# A shared checkpoint's name and fingerprint. Both are None for the start of training.
Base = tuple[str | None, str | None]


class Line(NamedTuple):
    """It begins when a job that did not resume from a local step has trained its first step."""

    token: str
    start: Base  # what that job loaded
    abandoned: dict[str, str | None]  # what a plain resume would have taken instead, with fingerprints
    last_base: Base | None = None  # what the newest local step continues, once there is one

    def write(self, run: Store) -> None:
        run.write(LINE_FILE, json.dumps(self._asdict()).encode())


def read_token(run: Store) -> str | None:
    return run.read(TOKEN_FILE, 100).decode(errors="replace").strip() if run.exists(TOKEN_FILE) else None


def read_line(run: Store, token: str | None) -> Line | None:
    """None if it is missing, damaged or another token's. Earlier releases wrote only the token."""
    try:
        line = Line(**json.loads(run.read(LINE_FILE, _MAX_LINE_BYTES)))
        last_base = line.last_base and (line.last_base[0], line.last_base[1])
        line = Line(line.token, (line.start[0], line.start[1]), dict(line.abandoned), last_base)
    except (DamagedCheckpointError, ValueError, LookupError, TypeError, RecursionError):
        return None
    return line if line.token == token else None
