"""Megatron's sharded state as one part of a step, for a run that has no Megatron trainer."""

import functools
from typing import Any

from ..run.step import Step
from ..run.trainer_run import TrainerRun
from . import compat
from .contents import of_whole_state
from .load import FastLoadStrategy, load_checked


def save_part(step: Step, state: dict[str, Any], name: str, *, asynchronous: bool) -> None:
    if step.timed.config.backend == "stock":
        step.store.child(name).make()
        compat.stock_save(state, step.store.path_of(name))
    else:
        take = functools.partial(of_whole_state, state, None, {}, step.timed.ranks)
        step.save_contents(take, name, asynchronous=asynchronous)


def load_part(run: TrainerRun, state: dict[str, Any], path: str) -> Any:
    strategy = FastLoadStrategy(run.config, collective=True)
    loaded = load_checked(state, path, strategy)
    run.note_load(path, strategy.nbytes)
    return loaded
