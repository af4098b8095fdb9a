"""What the contract asks of a trainer's driver, and what it sees of a job."""

import abc
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Protocol

from tests.support.faults import ranks_with_our_files
from tests.support.pretrain import json_lines
from tests.support.wandb_file import OfflineRun, read_run

LAST_STEP = 7


@dataclass(frozen=True)
class Options:
    """One job. It resumes if its directory has a checkpoint, and saves the step at which it stops."""

    variables: dict[str, str] = field(default_factory=dict)  # Without FAST_CKPT, it can't import the plugin.
    until: int = LAST_STEP
    interval: int = 3
    named_step: int | None = None  # The user asks for this checkpoint.
    asynchronous: bool = False
    write_delay_s: float = 0
    killed_after: int | None = None
    faults: dict[str, Any] = field(default_factory=dict)  # See `tests.nemo_plugin.faults.install`.
    nodes: list[tuple[str, str]] | None = None  # Each rank's disk, and where the rank sees it.


class Ranks(Protocol):
    """The processes of a job that has ended."""

    statuses: list[int]
    outputs: list[str]


class Driver(abc.ABC):
    """Launches one real trainer, which logs to offline W&B in `home`. It never imports the framework."""

    marker: ClassVar[str]
    ranks: ClassVar[int] = 2
    saves_per_step: ClassVar[int] = 1
    #: The key under which it logs each step's training loss.
    loss: ClassVar[str]
    #: A part of the name of a tensor that a resume reads.
    tensor: ClassVar[str]
    #: The name of a directory that the trainer would take for step 5.
    name_of_step_5: ClassVar[str]
    #: The checkpoint's name for the `exp_avg` of the last rank's first parameter.
    moment: ClassVar[str]
    #: The method after which the optimizer's state is loaded.
    loads_optimizer: ClassVar[str] = "torch.optim:Optimizer.load_state_dict"
    #: The subdirectory of a checkpoint that its records name.
    logged_part: ClassVar[str] = ""
    #: The features that the adapter lacks by design, with the words in which it says so.
    lacks: ClassVar[Mapping[str, str]] = {}

    @abc.abstractmethod
    def launch(self, home: Path, options: Options) -> Ranks: ...

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def paths(self, home: Path, step: int) -> list[Path]:
        """The checkpoints of a step that are on the disk."""

    def directory(self, home: Path) -> Path:
        return home / "checkpoints"

    def tensors_of(self, checkpoint: Path) -> Path:
        """The directory or file with the checkpoint's tensors."""
        return checkpoint

    def our_writers(self, checkpoint: Path) -> set[int]:
        """The ranks whose files show that our writer wrote them."""
        return ranks_with_our_files(self.tensors_of(checkpoint))

    def train(self, home: Path, **options: Any) -> "Job":
        log = self.directory(home) / "fast_ckpt_log.jsonl"
        log.unlink(missing_ok=True)
        shutil.rmtree(home / "wandb", ignore_errors=True)
        ranks = self.launch(home, Options(**options))
        return Job(self, home, ranks.statuses, ranks.outputs, json_lines(log) if log.exists() else [])


@dataclass(frozen=True)
class Job:
    """A job that has ended. The next job in the same `home` replaces its W&B run."""

    driver: Driver
    home: Path
    statuses: list[int]
    outputs: list[str]
    log: list[dict[str, Any]]

    @property
    def output(self) -> str:
        return "\n".join(self.outputs)

    @property
    def wandb(self) -> OfflineRun:
        return read_run(self.home / "wandb")

    @property
    def losses(self) -> list[float]:
        """In order, and without their steps, which Lightning's loggers count one short after a resume."""
        return [row[self.driver.loss] for row in self.succeeded().wandb.rows(self.driver.loss)]

    @property
    def steps_on_disk(self) -> list[int]:
        return [step for step in range(1, LAST_STEP + 1) if self.paths(step)]

    def paths(self, step: int) -> list[Path]:
        return self.driver.paths(self.home, step)

    def records(self, event: str) -> list[dict[str, Any]]:
        return [record for record in self.log if record["event"] == event]

    def succeeded(self) -> "Job":
        assert not any(self.statuses), "\n".join(output[-4000:] for output in self.outputs)
        return self

    def copy_to(self, home: Path) -> Path:
        """Copies the checkpoints alone, for another job to resume from."""
        shutil.copytree(self.driver.directory(self.home), self.driver.directory(home), symlinks=True)
        return home
