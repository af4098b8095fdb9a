"""Deletes old checkpoints in the background, once a newer one is committed."""

import os
import shutil
import threading

from ..errors import LoadError, describe
from ..notices import warn
from ..runs.checkup import examine
from ..runs.trackers import positions
from ..stores import files

_DOOMED_SUFFIX = ".fast-ckpt-deleting"
# Checkpoints that a resume found damaged. They are evidence, and are never deleted or counted.
damaged: set[str] = set()


class Retention:
    def __init__(self, keep: int | None) -> None:
        self._keep = keep
        self._non_persistent: str | None = None  # the last one that this process committed
        self._one_at_a_time = threading.Lock()

    def protects(self, directory: str) -> bool:
        return os.path.realpath(directory) in damaged

    def after_commit(self, directory: str, retain_interval: int | None) -> None:
        """`--fast-ckpt-keep`. Call it once the trackers name `directory`."""
        damaged.discard(os.path.realpath(directory))
        if self._keep:
            self._start(directory, self._keep, retain_interval)

    def after_non_persistent_commit(self, directory: str) -> None:
        damaged.discard(os.path.realpath(directory))
        self._non_persistent = directory

    def make_room_for_non_persistent(
        self, save_dir: str, leave_ckpt_num: int = 1, do_async: bool = False
    ) -> None:
        """Megatron's own clean-up keeps the highest number, committed or not, and deletes saves in flight."""
        if self._non_persistent:
            thread = self._start(self._non_persistent, leave_ckpt_num, None)
            if not do_async:
                thread.join()

    def _start(self, newest: str, keep: int, retain_interval: int | None) -> threading.Thread:
        # No daemon: the interpreter waits for it at exit.
        thread = threading.Thread(
            target=self._prune, args=(newest, keep, retain_interval), name="fast-ckpt-keep"
        )
        thread.start()
        return thread

    def _prune(self, newest: str, keep: int, retain_interval: int | None) -> None:
        run_directory = os.path.dirname(newest)
        with self._one_at_a_time:
            try:
                for directory in self._surplus(newest, keep, retain_interval):
                    # Renamed first, so that a crash leaves nothing that looks like a checkpoint.
                    os.rename(
                        directory,
                        os.path.join(run_directory, f".{os.path.basename(directory)}{_DOOMED_SUFFIX}"),
                    )
                    files.sync_directory(run_directory)
                for name in os.listdir(run_directory):
                    if name.startswith(".iter_") and name.endswith(_DOOMED_SUFFIX):
                        shutil.rmtree(os.path.join(run_directory, name))
            except (OSError, LoadError) as error:
                warn(f"could not delete old checkpoints in {run_directory}: {describe(error)}")

    def _surplus(self, newest: str, keep: int, retain_interval: int | None) -> list[str]:
        run_directory, name = os.path.split(newest)
        found = [position for position in positions(run_directory) if not position.release]
        names = [position.name for position in found]
        if name not in names or not self._is_whole(newest):
            return []
        surplus, kept = [], 1
        # Those after the newest belong to a run that was rolled back, or are still being written.
        for position in found[names.index(name) + 1 :]:
            directory = os.path.join(run_directory, position.name)
            retained = retain_interval and position.iteration % retain_interval == 0
            if retained or os.path.islink(directory) or not self._is_whole(directory):
                continue
            kept += 1
            if kept > keep:
                surplus.append(directory)
        return surplus

    def _is_whole(self, directory: str) -> bool:
        return not self.protects(directory) and not examine(directory, contents=False).problems
