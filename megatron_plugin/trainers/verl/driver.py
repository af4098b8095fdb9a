"""verl's drivers: which step they resume from, and when their tracker names a new one."""

import atexit
import concurrent.futures
import contextvars
import io
import os
import time
from collections.abc import Callable
from typing import Any

from ...distributed.ranks import Ranks
from ...errors import LoadError, SaveError
from ...format.trackers import TEXT_TRACKER
from ...integrity.formats.verl_step import ROLES, VERL_LOADER_STATE
from ...patching.rebind import rebound
from ...run.directory import RunOptions
from ...run.trainer_run import TrainerRun
from ...runs.choice import Choice
from ...runs.steps import step_named
from ...stores.posix import PosixStore
from ...timing.clock import Clock
from ...util.notices import warn
from ...util.paths import absolute, is_url, parent_and_name
from ...util.threads import in_thread
from .handshake import Handshake
from .worker import NAMING

_LOOK_AGAIN_S = 0.05
_chosen: contextvars.ContextVar[Choice | None] = contextvars.ContextVar("chosen", default=None)


def find_latest(original: Any, clock: Clock, path: Any, *args: Any, **kwargs: Any) -> str | None:
    """Stands in for `find_latest_ckpt_path`."""
    if choice := _chosen.get():
        return choice.path
    if args or kwargs or not _has_steps(path):
        return original(path, *args, **kwargs)
    # A loop of the user's own can't be asked to load another step, so this process reads all of it first.
    return _resume(clock, path, None, lambda choice: choice.path, Ranks(alone=True), lambda file: True)


def resume(load: Callable[[], Any], clock: Clock, directory: Any, named: Any, ranks: Ranks) -> Any:
    """Call a driver's own `load` with each step to try. The workers check their files as they load them."""
    step = None
    if named:
        directory, name = parent_and_name(named)
        if (step := step_named(name)) is None or NAMING.name(step) != name or not os.path.isdir(named):
            return load()
    if not _has_steps(directory):
        return load()

    def load_choice(choice: Choice) -> Any:
        token = _chosen.set(choice)
        try:
            return load()
        finally:
            _chosen.reset(token)

    return _resume(clock, directory, step, load_choice, ranks, lambda file: False)


class PpoDriver:
    """It writes the tracker atomically, and only once all of the step is durable."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._config = clock, clock.config
        self._moving: concurrent.futures.Future[None] | None = None
        atexit.register(self._wait)

    def load(self, original: Any, trainer: Any) -> Any:
        options = trainer.config.trainer
        if options.resume_mode not in ("auto", "resume_path") or options.get("default_hdfs_dir"):
            return original(trainer)
        self._wait()
        named = options.resume_from_path if options.resume_mode == "resume_path" else None
        return resume(
            lambda: original(trainer), self._clock, options.default_local_dir, named, Ranks(alone=True)
        )

    def fit(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """Training may run out of epochs before its last step, and Ray then ends the workers."""
        result = original(trainer, *args, **kwargs)
        if moving := self._moving:
            moving.result()
        return result

    def save(self, original: Any, trainer: Any) -> Any:
        if is_url(directory := trainer.config.trainer.default_local_dir):
            return original(trainer)
        run = PosixStore(directory, self._config.timeout)
        step = run.child(NAMING.name(trainer.global_steps))
        handshake = Handshake(step.path)
        is_async = self._config.asynchronous == "on" and not _is_read_at_once(trainer)
        if is_async:
            handshake.invite()
        else:
            handshake.withdraw()  # A killed job may have left its invitation.

        def move_tracker(text: str) -> None:
            self._wait()
            if is_async:
                self._moving = in_thread(lambda: self._move_when_durable(run, step, text))
            else:
                _move(run, step, text)

        def open_file(path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            is_tracker = mode == "w" and absolute(path) == run.path_of(TEXT_TRACKER)
            return _Text(move_tracker) if is_tracker else open(path, mode, *args, **kwargs)

        return rebound(original, open=open_file)(trainer)

    def _move_when_durable(self, run: PosixStore, step: PosixStore, text: str) -> None:
        handshake = Handshake(step.path)
        while (is_pending := handshake.is_pending(list(ROLES))) and handshake.is_invited():
            time.sleep(_LOOK_AGAIN_S)
        if is_pending:
            raise SaveError(f"a worker's save of {step.path} has failed")
        handshake.withdraw()
        _move(run, step, text)

    def _wait(self) -> None:
        """A worker raises its own failure, at its next save."""
        moving, self._moving = self._moving, None
        try:
            if moving:
                moving.result(self._config.timeout)
        except (SaveError, OSError) as error:
            warn(f"the tracker stays where it was: {error or 'the workers have not finished in time'}")


class _Text(io.StringIO):
    def __init__(self, on_close: Callable[[str], None]) -> None:
        super().__init__()
        self._on_close = on_close

    def __exit__(self, kind: Any, *exception: Any) -> None:
        if not kind:
            self._on_close(self.getvalue())


def _move(run: PosixStore, step: PosixStore, text: str) -> None:
    step.sync()
    run.write(TEXT_TRACKER, text.encode())


def _is_read_at_once(trainer: Any) -> bool:
    """After the last step, Ray ends the workers without waiting for them."""
    options = trainer.config.trainer
    is_last = trainer.global_steps >= getattr(trainer, "total_training_steps", 0)
    return is_last or bool(options.get("checkpoint_callback_class") or options.get("default_hdfs_dir"))


def _loader_states(step: Any) -> list[str]:
    return sorted(filter(VERL_LOADER_STATE.fullmatch, os.listdir(step)))


def _has_steps(directory: Any) -> bool:
    return bool(directory) and not is_url(directory) and bool(NAMING.names(PosixStore(directory)))


def _resume(
    clock: Clock,
    directory: Any,
    step: int | None,
    load: Callable[[Choice], Any],
    ranks: Ranks,
    is_checked_here: Callable[[str], bool],
) -> Any:
    options = RunOptions(absolute(directory), NAMING, trains=False)
    run = TrainerRun(lambda: options, clock)

    def check_and_load(choice: Choice | None) -> Any:
        if choice and choice.path:
            run.check_files(choice.path, is_checked_here, ranks)
            # The driver saves these itself, after the manifests.
            for name in ranks.on_first(
                lambda: _loader_states(choice.path), doing="resuming", raises=LoadError
            ):
                run.check_files(os.path.join(choice.path, name), ranks=ranks)
        return load(choice or Choice())

    # Each worker logs its own load.
    request = options.request(step, clock.config)
    return run.resume(check_and_load, request, ranks=ranks, report=lambda log: None, uses_local_tier=False)
