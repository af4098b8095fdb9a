"""PyTorch's `torch-checkpointing` package. It never syncs its files, so that is done here and timed."""

import functools
import importlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ...stores import files
from . import busy_loop, peers
from .apis import Action, is_installed
from .contender import Absent, Contender, State, blank

_NAME = "torch-checkpointing"
_NOT_INSTALLED = f"{_NAME} is not installed"
_TUNED_THREADS = 4


class _Manager:
    """A thread writes one item, so the state is split into as many. Made at its first use."""

    def __init__(self, state: State, threads: int, *, asynchronous: bool) -> None:
        self._state, self._threads, self._asynchronous = state, threads, asynchronous

    def items(self, state: State) -> dict[str, State]:
        keys = sorted(state, key=lambda key: -state[key].nbytes)
        shares = (keys[number :: self._threads] for number in range(self._threads))
        return {f"item{number}": {key: state[key] for key in share} for number, share in enumerate(shares)}

    @functools.cached_property
    def _manager(self) -> Any:
        package = importlib.import_module("torch_checkpointing")
        filesystem = importlib.import_module("torch_checkpointing.storage.filesystem")

        writer = package.CheckpointWriterConfig(file_write_max_threads=self._threads)
        saver = package.SyncCheckpointSaverConfig(writer_config=writer)
        if self._asynchronous:
            peers.check_can_share(self._state)
            # As with ours, the state may change once the call has returned.
            staging = package.CheckpointStagerConfig(use_async_staging=False)
            saver = package.AsyncCheckpointSaverConfig(writer_config=writer, staging_config=staging)
        # Its O_DIRECT writes are not aligned, and local filesystems refuse them.
        storage = filesystem.LocalFileSystemStorageConfig(use_direct_io=False)
        manager = package.CheckpointManager.Config(save=saver, storage_config=storage).build()
        manager.prewarm_staging(self.items(self._state))
        busy_loop.wait_for_background_work()
        return manager

    def ready(self, directory: str) -> Action:
        manager, items = self._manager, self.items(self._state)

        def finish(writing: Any) -> None:
            if writing:
                writing.result()
            dist.barrier()  # the first rank renames the directory
            with ThreadPoolExecutor(self._threads) as threads:
                own = Path(_path(directory)).glob(f"*_{dist.get_rank()}.pt")
                list(threads.map(files.sync_file, map(str, own)))
            files.sync_directory(_path(directory))
            files.sync_directory(directory)

        def save() -> Action | None:
            rest = functools.partial(finish, manager.save(_path(directory), items))
            return rest if self._asynchronous else rest()

        return save

    def read_back(self, directory: str) -> State:
        loaded = self._manager.load(_path(directory), into=self.items(blank(self._state)))
        return {key: tensor for item in loaded.values() for key, tensor in item.items()}

    def close(self) -> None:
        if manager := vars(self).pop("_manager", None):
            manager.close()


def _path(directory: str) -> str:
    return os.path.join(directory, "step")


def _contender(group: str, state: State, threads: int) -> Contender:
    manager = _Manager(state, threads, asynchronous=group == "async")
    name = _NAME if threads == 1 else f"{_NAME}, {threads} threads"
    return Contender(group, name, manager.ready, manager.read_back, manager.close)


def saves(state: State) -> Iterator[Contender | Absent]:
    if is_installed("torch_checkpointing"):
        yield from (_contender("save", state, threads) for threads in (1, _TUNED_THREADS))
    else:
        yield Absent("save", _NAME, _NOT_INSTALLED)


def async_saves(state: State) -> Iterator[Contender | Absent]:
    if is_installed("torch_checkpointing"):
        yield _contender("async", state, _TUNED_THREADS)
    else:
        yield Absent("async", _NAME, _NOT_INSTALLED)
