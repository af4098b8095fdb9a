"""Which step and which run directory a path names, whatever trainer wrote it."""

import os
import re
from typing import NamedTuple

from ..util.paths import Location, absolute

_WHOLE_NAME = re.compile(
    r"(?:tmp[_-])?(?:epoch[-_=]?[0-9]+[-_])?(?:global[_-]?step|step|checkpoint|iter)[-_=]?([0-9]{1,18})"
    r"(?:-v[0-9]+)?(?:\.ckpt|\.pth?)?"
)
# Lightning and NeMo join fields, as in `gpt--val_loss=0.12-step=99-last`.
_FIELD = re.compile(r"(?:^|-|[0-9]_)(?:global_)?step=([0-9]{1,18})(?:$|[-_]|\.ckpt$)")
_ITERATION_ZERO = re.compile("iter_0+")
# NeMo-RL has `step_170/policy/weights/iter_0000000`.
_LEVELS_TO_THE_REAL_STEP = 3


class StepDirectory(NamedTuple):
    step: int
    path: str  # of the directory, or the file, that holds all of the step


def step_named(name: str) -> int | None:
    """The step that one component of a path names."""
    match = _WHOLE_NAME.fullmatch(name) or _FIELD.search(name)
    return int(match[1]) if match else None


def step_directory(path: Location) -> StepDirectory | None:
    """The last component that names a step, unless it is only a part of another such directory."""
    parts = absolute(path).split("/")
    steps = [(depth, step) for depth, part in enumerate(parts) if (step := step_named(part)) is not None]
    if not steps:
        return None
    depth, step = steps[-1]
    if len(steps) > 1:
        # A trainer may have Megatron or DeepSpeed save inside its own step, under that number or under 0.
        outer_depth, outer_step = steps[-2]
        levels = depth - outer_depth
        is_repeat = levels == 1 and step == outer_step and parts[depth].startswith(("iter_", "global_step"))
        is_placeholder = levels <= _LEVELS_TO_THE_REAL_STEP and _ITERATION_ZERO.fullmatch(parts[depth])
        if is_repeat or is_placeholder:
            depth, step = outer_depth, outer_step
    return StepDirectory(step, "/".join(parts[: depth + 1]))


def step_and_run(path: Location) -> tuple[int | None, str]:
    """The step, if the path names one, and the directory for the run's own files, such as the log."""
    if not (found := step_directory(path)):
        return None, os.path.dirname(absolute(path))
    run, name = os.path.split(found.path)
    # Accelerate reads a number from every name in that directory.
    if os.path.basename(run) == "checkpoints" and name.startswith("checkpoint_"):
        run = os.path.dirname(run)
    return found.step, run
