"""Makes what Megatron-LM's and Bridge's `save_checkpoint` write after the shards atomic and durable.

Both write their trackers in place and never sync. Here each file is written aside and renamed, and a
tracker only once all that it names is on storage and in the run's lineage.

For an async save, the trainer's finalizer still runs on the calling thread, but what it does to storage is
only listed. A background thread then does that in the same order, before any later finalizer runs.
"""

import builtins
import contextlib
import functools
import inspect
import io
import os
import shutil
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..errors import DamagedCheckpointError, FastCkptError
from ..format import tensors
from ..format.names import TRAIN_STATE
from ..format.trackers import MAX_TRACKER_BYTES, STATE_TRACKER, TEXT_TRACKER
from ..patching.rebind import Overlay, rebound
from ..run.step import Step
from ..runs.catalog import read_tracker
from ..saving.deferred import DeferredFinalizer, Task
from ..saving.running import RunningSave
from ..stores import Store, store_at
from ..stores.files import temporary_name
from ..util.notices import warn_once
from ..util.paths import is_url
from . import compat
from .bucket_files import uploading_later

_NVRX_REQUESTS = "nvidia_resiliency_ext.checkpointing.async_ckpt.core"
_RUN_CONFIG_NAME = "get_checkpoint_run_config_filename"
_WRITING = ("dist_checkpointing", "schedule_async_save", "get_checkpoint_name")
_PUBLISHING = ("torch", "shutil", "ensure_directory_exists", "cleanup_old_non_persistent_checkpoint")
# Two say that the checkpoint is saved, and so must follow the trackers. The third handles its own errors.
_IN_ORDER = ("print_rank_0", "append_to_progress_log", "save_tokenizer_assets")
# What an adapter's start-up check asks of its `save_checkpoint`, as fields of a `Need`.
SAVE_CHECKPOINT: dict[str, Any] = {"mentions": _WRITING, "rebinds": _WRITING + _PUBLISHING}


class TrackerWriter:
    """Serves one call of `save_checkpoint`, and the finalizers that it defines."""

    def __init__(self, step: Step, save_checkpoint: Any) -> None:
        self._timed, self._run, self._function = step.timed, step.directory, save_checkpoint
        self._names = inspect.unwrap(save_checkpoint).__globals__
        self._checkpoint: Store | None = None  # stays None for a URL that is left to the framework
        self._is_named = self._is_recorded = self._others_wait = False
        self._previous: tuple[str, int] | None = None  # its path and step, if it is ours to delete
        self._run_config: tuple[str, str] | None = None  # its temporary name and its real one
        self._tasks: list[Task] | None = None  # while the finalizer that moves the trackers is being run

    def copy(self, **more: Any) -> Any:
        """Return a copy of `save_checkpoint` that writes through this object, with `more` of its globals."""
        return rebound(self._function, importer=self._import, **self._replacements(), **more)

    def deferring(self, schedule: Callable[..., Any]) -> Callable[..., Any]:
        """Return a stand-in for `schedule` that lets a request's trackers move in the background."""

        def schedule_deferred(*args: Any, **kwargs: Any) -> Any:
            for request in (*args, *kwargs.values()):
                finalizers = getattr(request, "finalize_fns", None)
                if finalizers and isinstance(finalizers[0], RunningSave):
                    self._defer(finalizers)
            return schedule(*args, **kwargs)

        return schedule_deferred

    def _defer(self, finalizers: list[Any]) -> None:
        """On the first rank, the trainer's finalizer for the trackers follows the commit of the shards."""
        theirs = finalizers.pop(1) if finalizers[1:] and _moves_trackers(finalizers[1]) else None

        def list_tasks() -> list[Task]:
            tasks: list[Task] = []
            if theirs:
                self._run.moving_trackers = self._timed.path, deferred
                try:
                    self._tasks = tasks
                    with uploading_later(tasks):
                        theirs()
                finally:
                    self._tasks = None
            if self._timed.commits:  # A local step is durable only after these.
                return tasks
            if tasks:
                return [*tasks, self._timed.watch.mark_durable]
            self._timed.watch.mark_durable()
            return []

        finalizers.insert(1, deferred := DeferredFinalizer(list_tasks, self._timed))

    def _in_order(self, task: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        if self._tasks is None:
            task(*args, **kwargs)
        else:
            self._tasks.append(functools.partial(task, *args, **kwargs))

    def _on_storage(self, task: Callable[..., object], /, *args: Any) -> None:
        if self._tasks is None:
            self._run.wait_for_trackers()
        self._in_order(task, *args)

    def _replacements(self) -> dict[str, Any]:
        names, distributed = self._names, Overlay(torch.distributed, barrier=self._barrier)
        replaced: dict[str, Any] = {
            "torch": Overlay(torch, save=self._torch_save, distributed=distributed),
            "shutil": Overlay(shutil, copy=self._copy),
            "open": self._opener(open),
            "get_checkpoint_name": self._checkpoint_name,
            "ensure_directory_exists": self._make_directory,
            "cleanup_old_non_persistent_checkpoint": self._clean_up,
        }
        replaced |= {n: functools.partial(self._in_order, names[n]) for n in _IN_ORDER if n in names}
        if msc := names.get("MultiStorageClientFeature"):  # it would write a local tracker in place
            replaced["MultiStorageClientFeature"] = Overlay(
                msc, is_enabled=lambda: msc.is_enabled() and not self._checkpoint
            )
        if maybe_msc := names.get("maybe_msc"):
            replaced["maybe_msc"] = Overlay(
                maybe_msc, open=self._opener(maybe_msc.open), os=self._os_of(maybe_msc)
            )
        if "file_exists" in names:
            replaced["file_exists"] = self._finder(names["file_exists"])
        if "open_file" in names:
            replaced["open_file"] = self._opener(names["open_file"])
        if _RUN_CONFIG_NAME in names:
            replaced[_RUN_CONFIG_NAME] = self._run_config_aside(names[_RUN_CONFIG_NAME])
        if "wandb_utils" in names:
            replaced["wandb_utils"] = Overlay(names["wandb_utils"], on_save_checkpoint_success=self._upload)
        return replaced

    def _os_of(self, client: Any) -> Overlay:
        return Overlay(client.os, path=Overlay(client.os.path, exists=self._finder(client.os.path.exists)))

    def _finder(self, stock_exists: Callable[..., bool]) -> Callable[..., bool]:
        """The tracker needs no look at storage, as `_previous_step` also answers for one that is missing."""

        def exists(path: Any, *args: Any, **kwargs: Any) -> bool:
            is_tracker = self._checkpoint and os.path.basename(path) == TEXT_TRACKER
            return bool(is_tracker) or stock_exists(path, *args, **kwargs)

        return exists

    def _import(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Megatron-LM imports some names inside the function. Only this one call of it sees the changes."""
        try:
            module = builtins.__import__(name, *args, **kwargs)
        except ImportError:
            if name != _NVRX_REQUESTS:  # It is imported even where it is not used.
                raise
            return Overlay(None, AsyncRequest=compat.Request)
        if module.__name__ != "megatron.training.utils.checkpoint_utils":
            return module
        return Overlay(
            module, **{_RUN_CONFIG_NAME: self._run_config_aside(getattr(module, _RUN_CONFIG_NAME))}
        )

    def _upload(self, *args: Any, **kwargs: Any) -> None:
        """Up to 0.20 the last rank uploads the tracker, which the first may not have written yet."""
        upload = self._names["wandb_utils"].on_save_checkpoint_success
        self._timed.last_steps.append(functools.partial(upload, *args, **kwargs))

    def _run_config_aside(self, real_name: Callable[[str], str]) -> Callable[[str], str]:
        """Stands in for the function that names `run_config.yaml`."""

        def name(directory: str) -> str:
            self._others_wait, path = True, real_name(directory)
            if not self._checkpoint or is_url(self._checkpoint.path):  # an object appears whole
                return path
            self._run_config = (os.path.basename(temporary_name(path)), os.path.basename(path))
            return self._checkpoint.path_of(self._run_config[0])

        return name

    @contextlib.contextmanager
    def sharing_failures(self) -> Iterator[None]:
        """Around the call. While the first rank writes the trackers, the others wait in a barrier.

        A local step's failure ends here, so that the trainer's code around the call goes on.
        """
        with self._timed.surviving():
            try:
                yield
            except Exception as error:
                if self._others_wait and not (isinstance(error, FastCkptError) and error.is_on_every_rank):
                    self._timed.ranks.agree(error, doing=f"saving {self._timed.path}")
                raise
            if self._timed.watch.phases.backend == "stock" and self._timed.config.backend != "stock":
                text = "this kind of checkpoint is written by the framework's own code, and only timed"
                warn_once(text, key="stock writer")

    def _checkpoint_name(self, *args: Any, **kwargs: Any) -> str:
        name = self._names["get_checkpoint_name"](*args, **kwargs)
        if not self._is_named:  # the first one that is asked for is the one that is saved
            is_legacy_file = os.fspath(name).endswith(".pt")
            path = os.path.dirname(os.path.dirname(name)) if is_legacy_file else os.fspath(name)
            self._is_named, self._timed.path = True, path
            self._run.wait_for_trackers(only_to=path)  # Our commit would remove their temporary files.
            if self._run.writes_shards or not is_url(path):
                self._checkpoint = store_at(path, self._timed.config.timeout)
        return name

    def _make_directory(self, name: str, check_parent: bool = True) -> None:
        # Only the first rank makes a checkpoint's own directory, and would fail alone. Our writer makes it.
        is_ours = not check_parent and self._checkpoint and self._run.writes_shards
        if not is_ours:
            self._names["ensure_directory_exists"](name, check_parent)

    def _clean_up(self, directory: str, leave_ckpt_num: int = 1, do_async: bool = False, **more: Any) -> None:
        if self._timed.ranks.is_first and not self._run.clean_up(
            directory, leave_ckpt_num, wait=not do_async
        ):
            self._names["cleanup_old_non_persistent_checkpoint"](directory, leave_ckpt_num, do_async, **more)

    def _barrier(self, *args: Any, **kwargs: Any) -> Any:
        """One that also carries a rank's failure to the others."""
        if args or kwargs:
            return torch.distributed.barrier(*args, **kwargs)
        self._others_wait = False
        return self._timed.ranks.agree(None, doing=f"saving {self._timed.path}")

    def _torch_save(self, value: object, path: Any, *args: Any, **kwargs: Any) -> None:
        if not (self._checkpoint and isinstance(path, str) and os.path.basename(path) == TRAIN_STATE):
            return torch.save(value, path, *args, **kwargs)
        self._on_storage(self._write_train_state, self._checkpoint, tensors.serialize(value))

    def _write_train_state(self, checkpoint: Store, content: bytes) -> None:
        with self._committing():
            checkpoint.write(TRAIN_STATE, content)

    def _copy(self, source: str, target: str) -> None:
        if (checkpoint := self._checkpoint) and os.path.basename(target) == STATE_TRACKER:
            self._on_storage(
                lambda: self._write_tracker(target, checkpoint.read(TRAIN_STATE, MAX_TRACKER_BYTES))
            )
        else:
            shutil.copy(source, target)

    def _opener(self, stock_open: Callable[..., Any]) -> Callable[..., Any]:
        def open_file(path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if not self._checkpoint or os.path.basename(path) != TEXT_TRACKER:
                return stock_open(path, mode, *args, **kwargs)
            return io.StringIO(str(self._previous_step(path))) if mode == "r" else self._new_tracker(path)

        return open_file

    @contextlib.contextmanager
    def _new_tracker(self, path: str) -> Iterator[io.StringIO]:
        yield (text := io.StringIO())
        self._on_storage(self._write_tracker, path, text.getvalue().encode())
        if self._tasks is None:
            self._delete_older()
        else:
            self._timed.last_steps.append(self._delete_older)

    def _delete_older(self) -> None:
        self._run.after_commit(self._timed.path)
        if self._previous and self._previous[1] < self._timed.step:
            self._run.delete_unless_retained(*self._previous)

    def _previous_step(self, tracker: str) -> int:
        """For `save_retain_interval`, which deletes that checkpoint. Zero deletes nothing."""
        self._others_wait = True
        self._on_storage(self._find_previous, self._store_of(tracker))
        # The framework would delete before the trackers have moved, or with `rmtree` in a bucket.
        if self._tasks is not None or is_url(tracker) or not self._previous:
            return 0
        (_, step), self._previous = self._previous, None
        return step

    def _find_previous(self, store: Store) -> None:
        with contextlib.suppress(DamagedCheckpointError):
            position = read_tracker(store, TEXT_TRACKER)
            if position and self._run.may_delete(store.path_of(position.name)):
                self._previous = (store.path_of(position.name), position.iteration)

    def _write_tracker(self, path: str, content: bytes) -> None:
        assert self._checkpoint
        with self._committing():
            # With --freeze-all-layers the tracker counts steps, and there is no checkpoint.
            if not self._is_recorded and (self._run_config or self._checkpoint.exists("")):
                self._name_run_config()
                self._checkpoint.sync()
                self._run.record(self._checkpoint.path)
                self._is_recorded = True
            self._store_of(path).write(os.path.basename(path), content)

    def _name_run_config(self) -> None:
        if self._checkpoint and self._run_config and self._checkpoint.exists(self._run_config[0]):
            self._checkpoint.rename(*self._run_config)

    def _store_of(self, file: str) -> Store:
        store = store_at(os.path.dirname(file) or ".", self._timed.config.timeout)
        assert store
        return store

    @contextlib.contextmanager
    def _committing(self) -> Iterator[None]:
        self._others_wait, started = True, time.monotonic()
        yield
        self._timed.watch.phases.commit_s += time.monotonic() - started


def _moves_trackers(finalizer: Any) -> bool:
    """Each release has its own name for it. One that we miss is still right, but makes training wait."""
    return inspect.isfunction(finalizer) and "tracker_filename" in finalizer.__code__.co_freevars
