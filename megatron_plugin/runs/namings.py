"""How each framework names the checkpoints in a run's directory."""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import DamagedCheckpointError, LoadError
from ..format.names import COMMON_FILE, LIGHTNING_STATE, NEMO_WEIGHTS
from ..format.trackers import DEEPSPEED_TRACKER, STATE_TRACKER, TEXT_TRACKER, Position, parse_tracker
from ..integrity.file_tensors import number_after
from ..integrity.formats.step import read_step_manifest
from ..stores import Store
from .steps import step_named

_NEMO_STATE_FILES = (LIGHTNING_STATE, COMMON_FILE, f"{NEMO_WEIGHTS}/{COMMON_FILE}")
_MAX_TAG_BYTES = 255


class Naming:
    """The defaults suit directories that are named after their steps."""

    trackers: Sequence[str] = ()  # the files that name the newest checkpoint, in order of precedence
    resumes_highest = False  # whether the trainer looks for its highest finished step instead

    def name(self, step: int) -> str:
        raise NotImplementedError

    def step(self, run: Store, name: str) -> int | None:
        match = re.search(r"[0-9]{1,18}$", name)
        return int(match[0]) if match and self.name(int(match[0])) == name else None

    def names(self, run: Store) -> list[str]:
        """All that is named like a checkpoint, whole or not."""
        entries = run.entries() or {}
        return [name for name in entries if entries[name].is_directory and self.step(run, name) is not None]

    def is_disposable(self, name: str) -> bool:
        """False for a checkpoint that a script has given a name of its own, which `keep` never deletes."""
        return True

    def named_in(self, content: bytes, path: str) -> str:
        """The checkpoint that a tracker names. Raises `DamagedCheckpointError` if it says nothing usable."""
        position = parse_tracker(content, path)
        return position.name if position.release else self.name(position.iteration)


@dataclass(frozen=True)
class MegatronNaming(Naming):
    """Megatron-LM's and Bridge's. `release` is no step of a run, and is not listed."""

    trackers: Sequence[str] = (STATE_TRACKER, TEXT_TRACKER)

    def name(self, step: int) -> str:
        return Position(step).name


@dataclass(frozen=True)
class StepNaming(Naming):
    """torchtitan's, and with another prefix that of Hugging Face's Trainer."""

    prefix: str = "step-"
    resumes_highest = True

    def name(self, step: int) -> str:
        return f"{self.prefix}{step}"


@dataclass(frozen=True)
class VerlNaming(Naming):
    trackers = (TEXT_TRACKER,)

    def name(self, step: int) -> str:
        return f"global_step_{step}"


@dataclass(frozen=True)
class DeepSpeedNaming(Naming):
    """A script may choose any tag. One that names no step, such as `best`, is not listed, and so is kept."""

    trackers = (DEEPSPEED_TRACKER,)

    def name(self, step: int) -> str:
        return f"global_step{step}"

    def names(self, run: Store) -> list[str]:
        entries = run.entries() or {}
        return [name for name in entries if entries[name].is_directory and _step_in_tag(name) is not None]

    def step(self, run: Store, name: str) -> int | None:
        if (step := _step_in_tag(name)) is None:
            with contextlib.suppress(DamagedCheckpointError):
                return manifest.step if (manifest := read_step_manifest(run.child(name))) else None
        return step

    def named_in(self, content: bytes, path: str) -> str:
        tag = content.decode("utf-8-sig", errors="replace").strip()
        if not tag.isprintable() or tag in ("", ".", "..") or "/" in tag or len(content) > _MAX_TAG_BYTES:
            raise DamagedCheckpointError(f"the tracker {path} is unreadable: {tag[:40]!r} is no tag")
        return tag


def _step_in_tag(tag: str) -> int | None:
    return int(tag) if re.fullmatch("[0-9]{1,18}", tag) else step_named(tag)


@dataclass(frozen=True)
class VersionedStepNaming(StepNaming):
    """That of `Run`. A step that is saved again gets `-v2`, `-v3` and so on after its name."""

    def step(self, run: Store, name: str) -> int | None:
        return super().step(run, re.sub(r"-v([2-9]|[1-9][0-9]{1,8})$", "", name))


@dataclass(frozen=True)
class NemoNaming(Naming):
    """Without links and EMA weights, which belong to another checkpoint."""

    disposable: str = ""  # a regular expression for the names that `keep` may delete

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
            with (
                contextlib.suppress(DamagedCheckpointError, ValueError),
                contextlib.closing(run.open(file)) as it,
            ):
                return number_after(it, "global_step")
        return None

    def is_disposable(self, name: str) -> bool:
        return bool(re.fullmatch(self.disposable, name))

    def _holds_one(self, run: Store, name: str) -> bool:
        try:
            return any(run.exists(f"{name}/{file}") for file in (NEMO_WEIGHTS, LIGHTNING_STATE, COMMON_FILE))
        except LoadError as error:
            if not isinstance(error.__cause__, PermissionError):  # as for lost+found
                raise
            return False
