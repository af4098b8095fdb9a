"""Tells a `TrainerRun` where and when one of verl's checkpoint managers saves and loads its role."""

import atexit
import contextlib
import functools
import os
import threading
from typing import Any

from ...distributed.ranks import Ranks
from ...engine.resources import shared_resources
from ...errors import DamagedCheckpointError
from ...format.metadata import DATA_SUFFIX
from ...format.trackers import TEXT_TRACKER
from ...integrity.formats.verl_step import ACTOR
from ...run.directory import RunOptions
from ...run.file_step import FileStep, Returns
from ...run.open_step import open_step
from ...run.trainer_run import TrainerRun
from ...runs.choice import ResumeRequest
from ...runs.namings import VerlNaming
from ...runs.steps import step_and_run, step_directory
from ...stores.posix import PosixStore
from ...timing.clock import Clock
from ...util.paths import absolute, is_url
from ...util.threads import in_thread
from ..shared import when_to_return, with_our_reader, with_our_writer
from . import live_state
from .handshake import Handshake

NAMING = VerlNaming()
NO_LOCAL_TIER = "verl's driver, which the workers can't ask, holds a part of each step"
_NO_DRIVER = "only verl's PPO trainers can be made to wait with their tracker, and only for FSDP"
# verl's supervised trainer and its model merger write over these, and no resume needs them.
_REWRITTEN_LATER = ("lora_train_meta.json", "huggingface/")
# How the names of each part's files begin, and the option that says whether it is loaded.
_PARTS = {"model": "should_load_model", "optim": "should_load_optimizer", "extra": "should_load_extra"}
_FIRST_LOOK_S, _SLOWEST_LOOK_S = 0.01, 2.0


class WorkerAdapter:
    """Each public method stands in for the manager's own, which it gets as `original`."""

    def __init__(self, clock: Clock, *, is_megatron: bool) -> None:
        self._is_megatron = is_megatron
        self._options = RunOptions(None, NAMING, why_no_local_tier=NO_LOCAL_TIER)
        self.run = TrainerRun(lambda: self._options, clock, shared_resources(clock.config))
        self.run.note_training()  # This says that there is no local tier.
        self._tidying: _Tidying | None = None
        self._loaded: str | None = None  # the step that this job has resumed from, until its first save

    def save(
        self,
        original: Any,
        manager: Any,
        local_path: Any,
        hdfs_path: Any = None,
        global_step: int = 0,
        max_ckpt_to_keep: Any = None,
    ) -> None:
        # Megatron's queue finishes such a save, which the switch times as it does any other.
        is_queued = self._is_megatron and manager.checkpoint_config.async_save
        if not local_path or is_url(local_path) or is_queued:
            return original(manager, local_path, hdfs_path, global_step, max_ckpt_to_keep)
        path, step = self._enter(local_path)
        named_step, log_directory = step_and_run(path)
        handshake, ranks = Handshake(os.path.dirname(path)), Ranks()
        may_accept = self.run.config.asynchronous == "on" and not self._is_megatron
        has_accepted = may_accept and ranks.on_first(lambda: handshake.accept(path), doing=f"saving {path}")
        # The driver moves its tracker, and may end the workers, as soon as they return.
        returns = when_to_return(self.run.config, None if has_accepted else _NO_DRIVER, Returns.DURABLE)
        number = global_step or named_step or 0
        with self.run.file_step(number, path, returns, log_directory=log_directory) as files:
            files.unlisted = _REWRITTEN_LATER
            if self._tidying:
                self._tidying.hurry()
            ranks.on_each(lambda: self._leave_tracked_step(path, step), doing=f"saving {path}")
            if has_accepted and ranks.is_first:
                files.when_durable.append(lambda: handshake.finish(path))
                files.timed.on_failure.append(lambda error: handshake.withdraw())
            if files.is_active:
                files.when_durable.append(
                    functools.partial(self._tidy, manager, path, step, max_ckpt_to_keep)
                )
            save = original if self._is_megatron else functools.partial(with_our_writer, original)
            save(manager, files.folder, hdfs_path, global_step, max_ckpt_to_keep)

    def rotate(self, original: Any, manager: Any, *args: Any, **kwargs: Any) -> None:
        """verl deletes before the new step is whole, or before the tracker has left the old one."""
        if not _active_step():
            original(manager, *args, **kwargs)

    def finalize_save(self, original: Any, manager: Any, **options: Any) -> None:
        """Under Megatron, this writes the role's own path into a file, and uploads it."""
        if files := _active_step():
            files.publish()
            options["local_path"] = files.path
        original(manager, **options)

    def load(self, original: Any, manager: Any, local_path: Any, *args: Any, **kwargs: Any) -> Any:
        self.run.wait()
        if not local_path or is_url(local_path):
            return original(manager, local_path, *args, **kwargs)
        path, step = self._enter(local_path)

        parts = [part for part, option in _PARTS.items() if getattr(manager, option)]
        skipped = (*(_PARTS.keys() - parts), *_REWRITTEN_LATER)
        own = f"_world_size_{Ranks().size}_rank_{Ranks().rank}.pt"

        def is_needed(file: str) -> bool:
            """Megatron's shards are checked as they are loaded."""
            return not (os.path.relpath(file, path).startswith(skipped) or file.endswith(DATA_SUFFIX))

        def load(choice: None) -> Any:
            Ranks().on_each(lambda: _check_none_is_missing(path, parts, own), doing=f"checking {path}")
            files = self.run.check_files(path, is_needed, is_kept=lambda file: file.endswith(own))
            read = original if self._is_megatron else with_our_reader(original, files)
            return read(manager, local_path, *args, **kwargs)

        # The driver chooses the step, and the next one after damage.
        source, log_directory = RunOptions(None, NAMING), step_and_run(path)[1]
        result = self.run.resume(load, ResumeRequest(), source=source, log_directory=log_directory)  # type: ignore[arg-type]
        if self.run.config.check_resume and (reason := live_state.why_not(manager)):
            self.run.cannot_check_resume(reason)
        self.run.check_resume(functools.partial(live_state.ask, manager))
        if step and Ranks().is_first:
            self.run.directory.note_loaded(step)
            self._loaded = step
        return result

    def _enter(self, local_path: Any) -> tuple[str, str | None]:
        """Return the role's path, and that of its step if the directories are named as verl names them."""
        path = absolute(local_path)
        found = step_directory(path)
        is_verls = found and found.path in (path, os.path.dirname(path))
        step = found.path if found and is_verls and found.path.endswith(NAMING.name(found.step)) else None
        self._options = RunOptions(step and os.path.dirname(step), NAMING, why_no_local_tier=NO_LOCAL_TIER)
        return path, step

    def _leave_tracked_step(self, path: str, step: str | None) -> None:
        """After a fallback, the tracker may name the very step that is now saved again, role by role."""
        loaded, self._loaded = self._loaded, None
        if not (step and loaded and loaded != step and _speaks_for(step, path)):
            return
        run = PosixStore(os.path.dirname(step), self.run.config.timeout)
        if os.path.dirname(loaded) == run.path and self.run.directory.tracked_path() == step:
            run.write(TEXT_TRACKER, str(NAMING.step(run, os.path.basename(loaded))).encode())

    def _tidy(self, manager: Any, path: str, step: str | None, limit: Any) -> None:
        directory = self.run.directory
        speaks_for_step = step and _speaks_for(step, path)
        if step and speaks_for_step:
            directory.record(step)
        manager.previous_saved_paths = [*(old for old in manager.previous_saved_paths if old != path), path]

        def delete_surplus() -> bool:
            """Return whether the tracker has left the earlier steps."""
            tracked = directory.tracked_path()
            for old in manager.previous_saved_paths[:-limit] if isinstance(limit, int) and limit > 0 else ():
                if not tracked or tracked not in (old, os.path.dirname(old)):
                    manager.previous_saved_paths.remove(old)
                    manager.remove_previous_save_local_path(old)
                    _remove_if_empty_step(os.path.dirname(old))
            if step and speaks_for_step and tracked == step:
                directory.after_commit(step)
            return tracked in (None, step)

        if not delete_surplus():
            self._tidying = _Tidying(delete_surplus, self.run)


class _Tidying:
    """Tries again until the driver has moved its tracker, or until the next save or the exit."""

    def __init__(self, attempt: Any, run: TrainerRun) -> None:
        self._attempt, self._run, self._is_late = attempt, run, threading.Event()
        self._ended = in_thread(self._keep_trying)
        atexit.register(self.hurry)

    def hurry(self) -> None:
        atexit.unregister(self.hurry)
        self._is_late.set()
        self._ended.exception()
        self._run.directory.wait_for_deletions()

    def _keep_trying(self) -> None:
        pause, is_last = _FIRST_LOOK_S, False
        while not is_last:
            is_last, pause = self._is_late.wait(pause), min(2 * pause, _SLOWEST_LOOK_S)
            is_last |= self._attempt()


def _check_none_is_missing(role: str, parts: list[str], ending: str) -> None:
    """It needs no manifest. A rank that has none of its files is left to verl: the world may be another."""
    files = {part: os.path.join(role, part.replace("extra", "extra_state") + ending) for part in _PARTS}
    present = [part for part, file in files.items() if os.path.exists(file)]
    if present and (missing := [part for part in parts if part not in present]):
        raise DamagedCheckpointError(f"{files[missing[0]]} is missing")


def _speaks_for(step: str, role: str) -> bool:
    """One role does what is done once for each step."""
    return role in (step, os.path.join(step, ACTOR))


def _remove_if_empty_step(folder: str) -> None:
    """It would look like a save that was killed."""
    if os.path.basename(folder).startswith(NAMING.name(0)[:-1]):
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def _active_step() -> FileStep | None:
    return files if (files := open_step()) and files.is_active else None
