"""Makes the files that Megatron writes after the shards, its trackers above all, atomic and durable.

Megatron writes them in place and never syncs. Here each is written aside and renamed, and a tracker
only once everything that it names is on storage.
"""

import contextlib
import io
import os
import shutil
import time
from collections.abc import Iterator
from typing import Any

import torch

from .. import ranks
from ..errors import DamagedCheckpointError
from ..format import tensors
from ..format.metadata import DATA_SUFFIX
from ..format.trackers import STATE_TRACKER, TEXT_TRACKER
from ..rebind import Overlay
from ..runs.trackers import read_tracker
from ..stores import files
from ..stores.filesystems import is_url
from ..timing.timed_save import TimedSave
from .retention import Retention

_TRAIN_STATE = "train_state.pt"


class Publishing:
    """Serves one call of `save_checkpoint`, and the finalizers that it defines."""

    def __init__(
        self, timed: TimedSave, retention: Retention, run_directory: str | None, retain_interval: int | None
    ) -> None:
        self.directory = ""
        self.started = False
        self._timed, self._retention = timed, retention
        self._run_directory, self._retain_interval = run_directory, retain_interval
        self._run_config: tuple[str, str] | None = None  # its temporary name and its real one
        self._synced = self._is_non_persistent = False

    def replacements(self, names: dict[str, Any]) -> dict[str, Any]:
        """For the globals of `save_checkpoint`."""
        distributed = Overlay(torch.distributed, barrier=self._barrier)
        replaced: dict[str, Any] = {
            "torch": Overlay(torch, save=self._torch_save, distributed=distributed),
            "shutil": Overlay(shutil, copy=self._copy),
            "cleanup_old_non_persistent_checkpoint": self._clean_up,
        }
        if msc := names.get("MultiStorageClientFeature"):  # it would write a local tracker in place
            replaced["MultiStorageClientFeature"] = Overlay(
                msc, is_enabled=lambda: msc.is_enabled() and is_url(self.directory)
            )
        if "maybe_msc" in names:
            self._open_as_stock = names["maybe_msc"].open
            replaced["maybe_msc"] = Overlay(names["maybe_msc"], open=self._open)
        else:  # before 0.19
            self._open_as_stock = names.get("open_file")
            replaced["open_file"] = self._open
        return replaced

    def imported(self, module: Any) -> Any:
        """`save_checkpoint` imports the name of `run_config.yaml` as it runs."""
        if module.__name__ != "megatron.training.utils.checkpoint_utils" or is_url(self.directory):
            return module

        def temporary_name(directory: str) -> str:
            self.started = True
            path = module.get_checkpoint_run_config_filename(directory)
            self._run_config = (files.temporary_name(path), path)
            return self._run_config[0]

        return Overlay(module, get_checkpoint_run_config_filename=temporary_name)

    def _barrier(self, *args: Any, **kwargs: Any) -> Any:
        """One that also carries a rank's failure to the others."""
        if args or kwargs:
            return torch.distributed.barrier(*args, **kwargs)
        return ranks.agree(None, doing=f"saving {self.directory}", timeout=None)

    def _torch_save(self, value: object, path: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(path, str) or os.path.basename(path) != _TRAIN_STATE or is_url(path):
            return torch.save(value, path, *args, **kwargs)
        with self._committing():
            files.replace_durably(path, tensors.serialize(value))

    def _copy(self, source: str, target: str) -> None:
        if os.path.basename(target) != STATE_TRACKER:
            shutil.copy(source, target)
            return
        with open(source, "rb") as file:
            self._replace_tracker(target, file.read())

    @contextlib.contextmanager
    def _open(self, path: str, mode: str = "r") -> Iterator[Any]:
        run_directory, name = os.path.split(path)
        if name != TEXT_TRACKER or is_url(path):
            with self._open_as_stock(path, mode) as file:
                yield file
        elif mode == "r":
            yield io.StringIO(str(self._previous_iteration(run_directory)))
        else:
            yield (text := io.StringIO())
            self._replace_tracker(path, text.getvalue().encode())
            if self._is_non_persistent:
                self._retention.after_non_persistent_commit(self.directory)
            elif os.path.realpath(run_directory) == os.path.realpath(self._run_directory or ""):
                self._retention.after_commit(self.directory, self._retain_interval)

    def _clean_up(self, *args: Any, **kwargs: Any) -> None:
        """Megatron calls this at the start of each non-persistent save."""
        self._is_non_persistent = True
        self._retention.make_room_for_non_persistent(*args, **kwargs)

    def _previous_iteration(self, run_directory: str) -> int:
        """For `--save-retain-interval`, which deletes that checkpoint. Zero deletes nothing."""
        try:
            position = read_tracker(run_directory, TEXT_TRACKER)
        except DamagedCheckpointError:
            return 0
        if not position or self._retention.protects(os.path.join(run_directory, position.name)):
            return 0
        return position.iteration

    def _replace_tracker(self, path: str, content: bytes) -> None:
        with self._committing():
            if not self._synced and files.exists(self.directory):
                if self._run_config and files.exists(self._run_config[0]):
                    files.sync_file(self._run_config[0])
                    files.publish(*self._run_config)
                files.sync_tree(self.directory, skip_suffix=DATA_SUFFIX)
                self._synced = True
            files.replace_durably(path, content)

    @contextlib.contextmanager
    def _committing(self) -> Iterator[None]:
        self.started, started_at = True, time.monotonic()
        yield
        self._timed.watch.phases.commit_s += time.monotonic() - started_at
