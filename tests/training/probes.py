"""Runs inside each rank, below the plugin: injects faults and writes down what happens."""

import atexit
import errno
import importlib.util
import itertools
import json
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

from torch.distributed import is_initialized

from tests.nemo_plugin.faults import die_together
from tests.support.attempts import watch_attempts
from tests.support.moments import zero_a_moment_after
from tests.support.reading import bytes_read

Note = Callable[..., None]


def install(
    notes: Path,
    rank: int,
    *,
    hide_plugin: bool = False,
    write_delay_s: float = 0,
    sigterm_at_step: int | None = None,
    fail_write_on_rank: int | None = None,
    fail_tracker_at_save: int | None = None,
    trace_files: bool = False,
    watch_loads: bool = False,
    refuse_directory_renames: bool = False,
    own_directories: bool = False,
    kill_at_step: int | None = None,
    kill_at_save: int | None = None,
    finalize_at_step: int | None = None,
    full_at: tuple[int, str] | None = None,
    trace_lookups: bool = False,
    trace_pinning: bool = False,
    count_reads: bool = False,
    sync_at_step: int | None = None,
    loses_a_moment_after: str | None = None,
    hold_storage: bool = False,
) -> None:
    from megatron.training import checkpointing, one_logger_utils, training

    # One file for all ranks, so that the order of its lines is the order of events.
    descriptor = os.open(notes, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def note(kind: str, **fields: Any) -> None:
        os.write(descriptor, json.dumps({"kind": kind, "rank": rank, **fields}).encode() + b"\n")

    _before(one_logger_utils, "on_save_checkpoint_end", lambda s, step, _: note("one_logger", s=s, step=step))
    atexit.register(lambda: note("exit", nvrx=_nvrx_seems_installed()))
    if sync_at_step:

        def choose(step: int, *_: Any) -> None:
            training.get_args().async_save = step != sync_at_step

        _before(training, "save_checkpoint_and_time", choose)
    if count_reads:
        load_base = checkpointing._load_base_checkpoint

        @wraps(load_base)
        def counting(*args: Any, **kwargs: Any) -> Any:
            with bytes_read() as counted:
                loaded = load_base(*args, **kwargs)
            note("read", nbytes=counted.nbytes)
            return loaded

        checkpointing._load_base_checkpoint = counting
    if hide_plugin:
        sys.modules["megatron_plugin"] = None
    if write_delay_s:
        _before(os, "pwrite", lambda *_: time.sleep(write_delay_s))
    if fail_write_on_rank == rank:
        _before(os, "pwrite", _no_space)
    if sigterm_at_step and rank == 0:
        steps = itertools.count(1)
        _before(training, "train_step", lambda *_: next(steps) == sigterm_at_step and _sigterm())
    if fail_tracker_at_save:
        _fail_tracker_at_save(fail_tracker_at_save)
    if trace_files:
        _trace_files(note)
    if watch_loads:
        watch_attempts(checkpointing, "_load_base_checkpoint", lambda alive: note("attempt", alive=alive))
    if refuse_directory_renames:
        _before(os, "rename", lambda source, _: os.path.isdir(source) and _unsupported())
    if kill_at_step:  # counted from this job's first
        begun = itertools.count(1)
        _before(training, "train_step", lambda *_: next(begun) == kill_at_step and die_together())
    if finalize_at_step:  # so that what a later kill leaves does not depend on the speed of storage
        reached, finalize = itertools.count(1), lambda: training.maybe_finalize_async_save(blocking=True)
        _before(training, "train_step", lambda *_: next(reached) == finalize_at_step and finalize())
    if kill_at_save:  # as a shared save of this step begins
        original = training.save_checkpoint_and_time

        @wraps(original)
        def save(iteration: int, *args: Any, **kwargs: Any) -> Any:
            if iteration == kill_at_save and not kwargs.get("non_persistent_ckpt"):
                die_together()
            return original(iteration, *args, **kwargs)

        training.save_checkpoint_and_time = save
    if full_at and full_at[0] == rank:
        is_full = re.compile(full_at[1]).search
        _before(os, "pwrite", lambda fd, *_: is_full(os.readlink(f"/proc/self/fd/{fd}")) and _no_space())
    if trace_lookups:
        for call in ("stat", "lstat", "listdir", "scandir"):
            _before(
                os,
                call,
                lambda path=".", *_, call=call: note(call, path=str(path), early=not is_initialized()),
            )
    if trace_pinning:
        from megatron_plugin.engine.device import Device

        Device.is_host = lambda *_: False
        _before(Device, "pin", lambda *_: note("pin"))
        _before(training, "train_step", lambda *_: note("step"))
    if loses_a_moment_after:
        zero_a_moment_after(loses_a_moment_after)
    if hold_storage:
        _hold_storage(note)
    if own_directories:
        os.mkdir(own := notes.parent / f"disk{rank}")
        os.chdir(own)


def identity(status: os.stat_result) -> list[int]:
    """Stays the same for a file, under any name, until it is written to."""
    return [status.st_ino, status.st_size, status.st_mtime_ns]


def _before(owner: object, name: str, action: Callable[..., object]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        action(*args)
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


def _sigterm() -> None:
    signal.raise_signal(signal.SIGTERM)


def _no_space(*_: object) -> None:
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _unsupported() -> None:
    raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))


def _nvrx_seems_installed() -> bool:
    try:
        importlib.import_module("nvidia_resiliency_ext")
    except ImportError:
        return importlib.util.find_spec("nvidia_resiliency_ext") is not None
    return True


def _fail_tracker_at_save(number: int) -> None:
    saves = itertools.count(1)

    def fail(descriptor: int) -> None:
        if "latest_checkpointed" in os.readlink(f"/proc/self/fd/{descriptor}") and next(saves) == number:
            _no_space()

    _before(os, "fsync", fail)


def _hold_storage(note: Note) -> None:
    """From the start of each save, storage answers only between polls. The next step polls until it ends."""
    from megatron.training import async_utils, checkpointing, training

    from tests.support.held_storage import HeldStorage

    storage = HeldStorage()
    (installed := storage.installed()).__enter__()
    atexit.register(installed.__exit__, None, None, None)

    def hold(iteration: int, *_: object) -> None:
        storage.is_on = iteration < training.get_args().train_iters  # The last save is waited for.

    def poll(*_: object) -> None:
        if storage.is_on or storage.was_waited_for:
            storage.poll_while(
                lambda: not async_utils.is_empty_async_queue(), training.maybe_finalize_async_save
            )

    def finalized(*_: object) -> None:
        note("finalized", on_main_thread=threading.current_thread() is threading.main_thread())

    _before(training, "save_checkpoint_and_time", hold)
    _before(training, "train_step", poll)
    _before(checkpointing, "on_save_checkpoint_success", finalized)


def _trace_files(note: Note) -> None:
    fsync = os.fsync

    def traced_fsync(descriptor: int) -> None:
        before = identity(os.fstat(descriptor))
        fsync(descriptor)
        note("fsync", file=before)

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event == "os.rename":
            source, target = map(os.fspath, args[:2])
            replaced = identity(os.stat(target)) if os.path.exists(target) else None
            note("rename", path=target, file=identity(os.stat(source)), replaced=replaced)
        elif event == "os.mkdir" and not os.path.exists(args[0]):
            note("mkdir", path=os.fspath(args[0]))
        elif event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
            note("open_for_writing", path=str(args[0]))

    os.fsync = traced_fsync
    sys.addaudithook(audit)
