"""`Run`, the public adapter for a training loop of one's own."""

import contextlib
import functools
import operator
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from ..config import FastCkptConfig
from ..dcp.writer import FastWriter
from ..distributed.ranks import Ranks, attempt
from ..errors import ConfigError, LoadError, SaveError
from ..resume_check.dcp_state import dcp_part, keys_of
from ..resume_check.parts import LiveState, Load, Part
from ..run.directory import RunOptions
from ..run.members import StepMembers
from ..run.step import Step
from ..run.stored import DEFAULT_PART, StoredStep
from ..run.trainer_run import TrainerRun
from ..runs.choice import Choice
from ..runs.namings import VersionedStepNaming
from ..stores import store_at, why_unserved
from ..timing.clock import Clock
from ..util.paths import Location, absolute
from ..util.torch_private import create_optimizer_state

State = dict[str, Any]
_LAST_STEP = 10**18 - 1


class Run:
    """One job's checkpoints: fast, timed saves, a resume that falls back, `keep` and the local tier.

        state = {"model": model, "optimizer": optimizer}
        with Run("checkpoints", keep=3) as run:
            start = run.resume(lambda checkpoint: checkpoint.load(state))
            for number in range(start + 1, 1001):
                train_one_step()
                if number % 100 == 0:
                    with run.step(number) as step:
                        step.save(state)

    All ranks make each call, in the same order, once the process group exists.

    Args:
        directory: A directory that all ranks share, or a bucket's URL.
        last_step: The step at which training ends. A resume never takes it from the local tier, which
            would leave a loop with nothing to train, and so without its final save to `directory`.
        **settings: Those of `FastCkptConfig`, such as `keep`, `local_dir` and `local_interval`.
    """

    def __init__(self, directory: Location, *, last_step: int | None = None, **settings: Any) -> None:
        config = FastCkptConfig(**settings)
        if not store_at(directory):
            raise ConfigError(why_unserved(directory))
        self._options = options = RunOptions(absolute(directory), VersionedStepNaming(), last_step=last_step)
        self._run = TrainerRun(lambda: options, Clock(config), is_asked_for=True)
        if not self._run.directory.catalog:
            raise ConfigError(f"Run can't save to {absolute(directory)} with backend=stock")

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def resume(self, load: Callable[["Checkpoint"], object], step: int | None = None) -> int:
        """Load the newest whole checkpoint, and return its step. Return 0 if there is none yet.

        With `check_resume=on`, each state that `load` has loaded is then compared with the checkpoint.

        Args:
            load: It is called with a checkpoint, and after damage again with the one before it.
            step: Load this step from `directory`. If it is missing or damaged, no other is tried.

        Raises:
            DamagedCheckpointError: No checkpoint that may be taken is whole.
        """

        checkpoint: Checkpoint | None = None

        def load_choice(choice: Choice | None) -> int:
            nonlocal checkpoint
            if not choice or not choice.path:
                return 0
            checkpoint = Checkpoint(self._run, choice)
            load(checkpoint)
            self._run.note_load(choice.path, 0)
            return checkpoint.step

        self._run.wait()
        request = self._options.request(None if step is None else _checked(step), self._run.config)
        start = self._run.resume(load_choice, request)
        if checkpoint:
            checkpoint._check()
        # The state's size is unknown, but the node can still be tidied.
        self._run.prepare([], 0, asynchronous=False)
        return start

    def local_save_due(self, step: int) -> bool:
        """Return whether to call `step(step, local=True)` now. Without `local_dir`, it never is."""
        return self._run.local_save_due(_checked(step))

    @contextlib.contextmanager
    def step(
        self, number: int, *, local: bool = False, asynchronous: bool | None = None
    ) -> Iterator["StepWriter"]:
        """Save one checkpoint. All that the block saves is committed together, or not at all.

        Args:
            number: The step that has just been trained.
            local: Save to the local tier. A failure there gives an alert, and training goes on.
            asynchronous: Return once the tensors are copied. The next step waits for the commit and raises
                its failure, as `wait` and `close` do. By default, the setting `asynchronous` decides.
        """
        if self._run.saving:
            raise SaveError(f"step {number} can't begin inside the save of {self._run.saving.path}")
        if asynchronous is None:
            asynchronous = self._run.config.asynchronous == "on"
        self._run.note_training()
        with self._run.step(_checked(number), local=local) as step:
            members = StepMembers(step)
            yield StepWriter(step, members, asynchronous)
            members.gather()

    def wait(self) -> None:
        """Wait until an asynchronous step is committed, and raise its failure."""
        self._run.wait()

    def close(self) -> None:
        """Wait until every step is committed and old ones are deleted, and give back the memory."""
        try:
            self._run.close()
        finally:
            self._run.close_local_tier()


class StepWriter:
    """What `Run.step` yields."""

    def __init__(self, step: Step, members: StepMembers, asynchronous: bool) -> None:
        self._step, self._members, self._asynchronous = step, members, asynchronous

    def save(self, state: State, name: str = DEFAULT_PART) -> None:
        """Save what `dcp.save` or Megatron's `dist_checkpointing.save` takes, as the subdirectory `name`."""
        step, config = self._open_step(), self._step.timed.config
        self._members.add_part(name)
        if _has_megatron_shards(state):
            from ..mcore.whole_state import save_part

            save_part(step, state, name, asynchronous=self._asynchronous)
        elif config.backend == "stock":
            dcp.save(state, storage_writer=FastWriter(step.store.path_of(name), config))
        else:
            step.save_state(state, name, asynchronous=self._asynchronous)

    def write(self, name: str, content: bytes) -> None:
        """Add a file of up to 64 MiB. Only the rank that has the content calls this."""
        self._open_step()
        self._members.add_file(name, content)

    def _open_step(self) -> Step:
        if self._step.has_ended:
            raise SaveError(f"the block that saves {self._step.path} has ended")
        return self._step


class Checkpoint:
    """What `Run.resume` passes to `load`. `step` is its number."""

    def __init__(self, run: TrainerRun, choice: Choice) -> None:
        self.step, self._run, self._path = run.step_of(choice), run, choice.path or ""
        self._to_check: dict[str, tuple[State, str, set[str]]] = {}
        self._not_compared: dict[str, str] = {}

    def load(self, state: State, name: str = DEFAULT_PART) -> State:
        """Load the save `name` in place, as `dcp.load` does. For Megatron's shards, use what is returned."""
        path = Ranks().on_each(lambda: self._stored.path_of_part(name), doing="resuming", raises=LoadError)
        if _has_megatron_shards(state):
            from ..mcore.whole_state import load_part

            # Those are made for one load, and the loop can't be asked for new ones.
            self._not_compared[f"{name}, which has Megatron's shards"] = f"^{re.escape(name)}/"
            return load_part(self._run, state, path)
        for value in state.values():
            if isinstance(value, torch.optim.Optimizer):  # DCP would silently load none of its moments.
                create_optimizer_state(value)
        # A state that can't be listed fails in the load, on every rank.
        keys = attempt(lambda: keys_of(_without_loaders(state)))[0] if self._run.config.check_resume else None
        self._run.load_state(state, path)
        if keys is not None:
            self._to_check[name] = (compared := _without_loaders(state)), path, keys
            prefix = "" if name == DEFAULT_PART else f"{name}/"
            for key in state.keys() - compared.keys():
                self._not_compared[f"the data loader {prefix}{key}"] = (
                    rf"^{re.escape(f'{prefix}{key}')}(\.|$)"
                )
        return state

    def read(self, name: str) -> bytes:
        """Return the file that `write` saved. Any rank may call this alone."""
        return self._stored.read(name)

    def _check(self) -> None:
        def ask(load: Load) -> LiveState:
            parts: list[Part] = [
                dcp_part(state, path, required=keys, prefix="" if name == DEFAULT_PART else f"{name}/")
                for name, (state, path, keys) in self._to_check.items()
            ]
            return LiveState(parts, not_compared=self._not_compared)

        if self._to_check:
            self._run.check_resume(ask)
        else:
            self._run.cannot_check_resume(
                "Run compares only what `checkpoint.load` loads without Megatron's shards"
            )

    @functools.cached_property
    def _stored(self) -> StoredStep:
        store = store_at(self._path, self._run.config.timeout)
        assert store
        return StoredStep(store)


def _without_loaders(state: State) -> State:
    """Asking a data loader for its state would start its iterator before the loop does."""
    return {key: value for key, value in state.items() if not isinstance(value, torch.utils.data.DataLoader)}


def _checked(step: int) -> int:
    if not 0 <= (number := operator.index(step)) <= _LAST_STEP:
        raise ValueError(f"a step is a whole number from 0 to {_LAST_STEP}, not {step}")
    return number


def _has_megatron_shards(value: object) -> bool:
    if not (mapping := sys.modules.get("megatron.core.dist_checkpointing.mapping")):
        return False
    if isinstance(value, dict | list):
        return any(map(_has_megatron_shards, value.values() if isinstance(value, dict) else value))
    return isinstance(value, mapping.ShardedBase)
