"""How each framework names the checkpoints in a run's directory."""

import contextlib
import itertools
import pickletools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from ..errors import DamagedCheckpointError, LoadError
from ..format.names import COMMON_FILE, LIGHTNING_STATE, NEMO_WEIGHTS
from ..format.trackers import STATE_TRACKER, TEXT_TRACKER, Position
from ..stores import Store

_NEMO_STATE_FILES = (LIGHTNING_STATE, COMMON_FILE, f"{NEMO_WEIGHTS}/{COMMON_FILE}")
_MAX_PICKLE_BYTES = 256 << 20


class Naming(Protocol):
    @property
    def trackers(self) -> Sequence[str]:
        """The files that name the newest checkpoint, in order of precedence."""

    @property
    def resumes_highest(self) -> bool:
        """Whether the trainer looks for its highest finished step, rather than for a tracker or a name."""

    def name(self, step: int) -> str: ...

    def names(self, run: Store) -> list[str]:
        """All that is named like a checkpoint, whole or not."""

    def step(self, run: Store, name: str) -> int | None: ...


@dataclass(frozen=True)
class MegatronNaming:
    """Megatron-LM's and Bridge's. `release` is no step of a run, and is not listed."""

    trackers: Sequence[str] = (STATE_TRACKER, TEXT_TRACKER)
    resumes_highest = False

    def name(self, step: int) -> str:
        return Position(step).name

    def names(self, run: Store) -> list[str]:
        entries = run.entries() or {}
        return [name for name in entries if entries[name].is_directory and self.step(run, name) is not None]

    def step(self, run: Store, name: str) -> int | None:
        match = re.fullmatch(r"iter_([0-9]+)", name)
        return int(match[1]) if match and Position(int(match[1])).name == name else None


@dataclass(frozen=True)
class StepNaming:
    """torchtitan's."""

    trackers = ()
    resumes_highest = True

    def name(self, step: int) -> str:
        return f"step-{step}"

    def names(self, run: Store) -> list[str]:
        entries = run.entries() or {}
        return [name for name in entries if entries[name].is_directory and self.step(run, name) is not None]

    def step(self, run: Store, name: str) -> int | None:
        match = re.fullmatch(r"step-(0|[1-9][0-9]{0,17})", name)
        return int(match[1]) if match else None


@dataclass(frozen=True)
class VersionedStepNaming(StepNaming):
    """That of `Run`. A step that is saved again gets `-v2`, `-v3` and so on after its name."""

    def step(self, run: Store, name: str) -> int | None:
        return super().step(run, re.sub(r"-v([2-9]|[1-9][0-9]{1,8})$", "", name))


@dataclass(frozen=True)
class NemoNaming:
    """Without links and EMA weights, which belong to another checkpoint."""

    trackers = ()
    resumes_highest = False

    def name(self, step: int) -> str:
        """Only for the log of a local step. NeMo names all others itself."""
        return f"step={step}"

    def names(self, run: Store) -> list[str]:
        return [
            name
            for name, entry in (run.entries() or {}).items()
            if not (entry.is_link or name.startswith(".") or name.removesuffix(".ckpt").endswith("-EMA"))
            and (name.endswith(".ckpt") or (entry.is_directory and self._holds_one(run, name)))
        ]

    def step(self, run: Store, name: str) -> int | None:
        """The trainer's. Names need not hold it, and copying a run loses the files' times."""
        for file in (name, *(f"{name}/{file}" for file in _NEMO_STATE_FILES)):
            with contextlib.suppress(DamagedCheckpointError, ValueError):
                return _global_step(run, file)
        return None

    def _holds_one(self, run: Store, name: str) -> bool:
        try:
            return any(run.exists(f"{name}/{file}") for file in (NEMO_WEIGHTS, LIGHTNING_STATE, COMMON_FILE))
        except LoadError as error:
            if not isinstance(error.__cause__, PermissionError):  # as for lost+found
                raise
            return False


def _global_step(run: Store, name: str) -> int | None:
    with contextlib.closing(run.open(name)) as file:
        offset, nbytes, _ = file.archive(0, file.size).records["data.pkl"]
        pickled = bytes(file.read(offset, min(nbytes, _MAX_PICKLE_BYTES)))
    values = (value for code, value, _ in pickletools.genops(pickled) if "PUT" not in code.name)
    step = next((b for a, b in itertools.pairwise(values) if a == "global_step"), None)
    return step if isinstance(step, int) else None
