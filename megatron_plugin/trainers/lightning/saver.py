"""How one kind of trainer strategy saves and loads. The base class serves an unknown one: it only times."""

import os
from contextlib import AbstractContextManager
from typing import Any

from ...distributed.ranks import Ranks
from ...engine.resources import shared_resources
from ...resume_check.parts import LiveState, Load
from ...run.directory import RunOptions
from ...run.step import Step
from ...run.trainer_run import TrainerRun
from ...runs.namings import NemoNaming
from ...saving.serving import served_store
from ...timing.clock import Clock
from ...util.notices import warn_once
from ...util.paths import absolute, is_url
from . import hooks, live_state


class Saver:
    sharded = False  # whether all ranks take part in the strategy's own load
    drops_suffix = False  # whether the strategy saves `NAME.ckpt` as the directory `NAME`

    def __init__(self, trainer: Any, clock: Clock) -> None:
        self.trainer, self.config = trainer, clock.config
        self.run = self._new_run(clock)

    def _new_run(self, clock: Clock) -> TrainerRun:
        return TrainerRun(self.options, clock, shared_resources(self.config))

    @property
    def running(self) -> bool:
        return self.trainer.state.status == "running"

    def options(self) -> RunOptions:
        directory = str(getattr(self.trainer.checkpoint_callback, "dirpath", None) or "")
        return RunOptions(
            directory,
            NemoNaming(hooks.pattern_of_names(self.trainer) if self.keep() else ""),
            format="Lightning's own" if is_url(directory) else "torch_dist",
            rotates=True,
            keep=self.keep(),
            why_no_local_tier=self.why_no_local_tier(),
            last_step=self.trainer.max_steps if self.trainer.max_steps >= 0 else None,
        )

    def keep(self) -> int | None:
        """How many checkpoints the run keeps, if the trainer deletes none by itself."""
        return None

    def why_no_local_tier(self) -> str | None:
        return (
            "it needs NeMo 2's MegatronStrategy. After a resume from the middle of an epoch, Lightning by "
            "itself does not go on where its data stopped"
        )

    def attach(self) -> None:
        """Called before each `fit`, `validate`, `test` and `predict`."""
        strategy = self.trainer.strategy
        self.leave_alone(f"{type(strategy).__name__} with {type(strategy.checkpoint_io).__name__}")

    def reserve(self) -> None:
        """Called before the first step, once the model is on its device."""

    def why_no_resume_check(self) -> str | None:
        return f"fast-ckpt does not know how {type(self.trainer.strategy).__name__} saves"

    def live_state(self, load: Load) -> LiveState:
        """Collective. Called before the first step, for `check_resume`."""
        return live_state.ask(self.trainer, load)

    def after_step(self) -> None:
        """Collective."""

    def before_hook(self, name: str) -> None:
        """Called before the other callbacks' hooks of this name."""

    def after_training(self) -> None:
        """Collective. Other callbacks may read the checkpoints from now on."""

    def finish(self) -> None:
        """Collective. Commits the saves that are still in flight."""

    def location(self, path: Any) -> str:
        """The file or directory that is the checkpoint."""
        if path is None:  # NVRx's local checkpoints
            return os.path.join(self.trainer.default_root_dir, "unnamed")
        name = absolute(os.path.expanduser(path))
        return name.removesuffix(".ckpt") if self.drops_suffix else name

    def loader(self, original: Any, path: Any) -> Any:
        """What loads this path, given the framework's own method. Runs on every rank."""
        return original

    def knows(self, location: str) -> bool:
        """Whether the catalog can judge what is there. Runs on rank 0, after `loader`."""
        return False

    def needs_crcs(self, path: Any, location: str) -> bool:
        """Whether the framework's own code reads `location`, a candidate for `path`, unchecked."""
        return False

    def resume_path(self, location: str) -> Any:
        """What the trainer takes to resume from this checkpoint."""
        return location

    def step(self, location: str, *, alone: bool = False) -> AbstractContextManager[Step]:
        return self.run.step(self.trainer.global_step, location, ranks=Ranks(alone=alone))

    def timed_save(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        with self.step(self.location(path)):
            return original(path, *args, **kwargs)

    def writes(self, path: Any) -> bool:
        """Whether our writer and reader serve this path."""
        if is_url(path):  # Lightning lists, renames and deletes there with a client of its own
            warn_once(
                f"{path} is a URL; under NeMo, the framework's own code saves and loads it, unchecked",
                key="url",
            )
        return not is_url(path) and served_store(path, self.config) is not None

    def leave_alone(self, what: str) -> None:
        warn_once(f"{what} is not a way of saving that fast-ckpt knows; it is left as it is, and only timed")
