"""What all saves through the switch share: the settings, the clock, and a path's step and log."""

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from ..config import FastCkptConfig, is_enabled_by_variable
from ..distributed.ranks import Ranks
from ..errors import ConfigError
from ..patching import switch_state
from ..run.open_step import open_step
from ..runs.steps import step_and_run
from ..saving.checkpointer import is_part_of_a_save
from ..timing.clock import Clock
from ..timing.timed_save import TimedSave
from ..util.notices import warn_once
from ..util.paths import Location, absolute

T = TypeVar("T")

_unnamed_saves = itertools.count(1)


@functools.cache
def clock() -> Clock:
    """Raises `ConfigError` for a bad setting."""
    is_enabled_by_variable()
    return Clock(FastCkptConfig())


def clock_for_a_load() -> Clock | None:
    """A bad setting stops only a process that saves."""
    try:
        return clock()
    except ConfigError as error:
        warn_once(f"{error}. Loads are the framework's own, and a save will fail")
        return None


def per_thread(make: Callable[[], T]) -> Callable[[], T]:
    """Like `functools.cache`, for what two threads that save at once must not share."""
    kept = threading.local()
    return lambda: vars(kept).get("value") or vars(kept).setdefault("value", make())


@contextlib.contextmanager
def timing(path: Location, ranks: Ranks) -> Iterator[TimedSave]:
    timer, (step, run) = clock(), step_and_run(path)
    switch_state.used = True
    if (files := open_step()) and files.holds(path):  # It is a part of a trainer's step.
        yield files.timed
        return
    for name in ("keep", "local_dir"):
        if getattr(timer.config, name):
            warn_once(
                f"the {name} setting does nothing here, as this trainer's resume and retention are its own"
            )
    step = next(_unnamed_saves) if step is None else step
    with timer.timing(step, absolute(path), ranks=ranks, run_directory=run) as timed:
        yield timed


@contextlib.contextmanager
def timing_a_load(path: Location, ranks: Ranks | None) -> Iterator[list[int]]:
    """Add this rank's bytes to the list. Logged in no file, as the directory may be another job's."""
    switch_state.used, started, nbytes = True, time.monotonic(), list[int]()
    yield nbytes
    if clock().config.check_resume:
        warn_once("check_resume=on does nothing for a load that a script makes through DCP or Megatron Core")
    if ranks:
        seconds = time.monotonic() - started
        clock().report_load(step_and_run(path)[0] or 0, absolute(path), seconds, sum(nbytes), ranks, None)


def is_an_adapters() -> bool:
    """Whether an adapter makes this call itself. In a step of files, it is the trainer that does."""
    return is_part_of_a_save() and not open_step()


def leave_alone(what: str) -> None:
    warn_once(f"{what} is not exactly stock, so it is left as it is; its saves are only timed")
