"""`--fast-ckpt-keep`: deletes old checkpoints in the background, after a newer one is committed."""

import os
import shutil
import threading

from ..engine import files
from ..engine.checkup import examine
from ..engine.trackers import positions
from ..errors import LoadError, describe
from ..notices import warn

_DOOMED_SUFFIX = ".fast-ckpt-deleting"
# Checkpoints that a resume found damaged. They are evidence, and are never deleted or counted.
damaged: set[str] = set()


class Retention:
    def __init__(self, keep: int | None) -> None:
        self._keep = keep
        self._one_at_a_time = threading.Lock()

    def protects(self, directory: str) -> bool:
        return os.path.realpath(directory) in damaged

    def after_commit(self, directory: str, retain_interval: int | None) -> None:
        """Call it once the trackers name `directory`."""
        damaged.discard(os.path.realpath(directory))
        if self._keep:
            # No daemon: the interpreter waits for it at exit.
            threading.Thread(
                target=self._prune, args=(directory, retain_interval), name="fast-ckpt-keep"
            ).start()

    def _prune(self, newest: str, retain_interval: int | None) -> None:
        run_directory = os.path.dirname(newest)
        with self._one_at_a_time:
            try:
                for directory in self._surplus(newest, retain_interval):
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

    def _surplus(self, newest: str, retain_interval: int | None) -> list[str]:
        run_directory, name = os.path.split(newest)
        found = [position for position in positions(run_directory) if not position.release]
        names = [position.name for position in found]
        if name not in names or not self._is_whole(newest):
            return []
        assert self._keep
        surplus, kept = [], 1
        # Those after the newest belong to a run that was rolled back, or are still being written.
        for position in found[names.index(name) + 1 :]:
            directory = os.path.join(run_directory, position.name)
            retained = retain_interval and position.iteration % retain_interval == 0
            if retained or os.path.islink(directory) or not self._is_whole(directory):
                continue
            kept += 1
            if kept > self._keep:
                surplus.append(directory)
        return surplus

    def _is_whole(self, directory: str) -> bool:
        return not self.protects(directory) and not examine(directory, contents=False).problems
