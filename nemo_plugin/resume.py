"""Checks and logs each load, and resumes from the newest whole checkpoint if NeMo's choice is damaged."""

import os
import time
from collections.abc import Callable
from typing import Any, TypeVar

from megatron_plugin import ranks
from megatron_plugin.errors import DamagedCheckpointError, LoadError, describe
from megatron_plugin.stores.filesystems import is_url
from megatron_plugin.timing.record import Alert, Event
from megatron_plugin.timing.reporter import reporter
from megatron_plugin.timing.stopwatch import load_record
from megatron_plugin.timing.timed_save import size_on_storage

from . import nemo_hooks, stored
from .way import Way

T = TypeVar("T")


class Resume:
    """Both public methods are collective, and take the place of Lightning's, which they get as `original`."""

    def __init__(self, way: Way) -> None:
        self._way, self._trainer = way, way.trainer

    def load(self, original: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not checkpoint_path:
            return original(checkpoint_path, *args, **kwargs)
        way, started = self._way, time.monotonic()
        location, way.bytes_read = way.location(checkpoint_path), 0
        load = way.loader(original, checkpoint_path)

        def look() -> int:
            if is_url(location):
                return 0
            way.check(checkpoint_path)
            return stored.saved_step(location) or 0

        step = on_first_rank(look, location)
        result = load(checkpoint_path, *args, **kwargs)
        seconds = time.monotonic() - started
        nbytes = way.bytes_read or (size_on_storage(location) if ranks.rank() == 0 else 0)
        self._report(load_record(step, location, seconds, nbytes))
        return result

    def restore(self, original: Any, checkpoint_path: Any = None) -> None:
        preset = self._trainer.ckpt_path  # by NeMo, unless the path came through `fit(ckpt_path=...)`
        try:
            try:
                return original(checkpoint_path)
            except DamagedCheckpointError as error:
                damage = str(error)
            self._fall_back(original, checkpoint_path, damage, preset=str(preset) == str(checkpoint_path))
        except DamagedCheckpointError as error:
            self._report(Alert("Resume failed", str(error)))
            reporter.flush_before_failing()
            raise

    def _fall_back(self, restore: Any, path: Any, damage: str, *, preset: bool) -> None:
        way, newest = self._way, self._way.location(path)
        directory = os.path.dirname(newest)
        found = preset and self._trainer.state.fn == "fit"
        owner = nemo_hooks.owner_of_found_checkpoint(self._trainer, newest) if found else None
        if not ranks.from_first(owner is not None):
            raise DamagedCheckpointError(f"{damage}. It was asked for by name, so no other is tried")
        if not way.config.fallback:
            raise DamagedCheckpointError(f"{damage}. Fallback is off")

        candidates, unplaced = on_first_rank(lambda: self._others(newest), directory)
        troubles = {newest: damage} | unplaced
        for candidate in candidates:
            try:
                restore(way.resume_path(candidate))
                break
            except DamagedCheckpointError as error:
                troubles[candidate] = str(error)
        else:
            raise DamagedCheckpointError(
                f"there is no whole checkpoint in {directory}: {'; '.join(troubles.values())}"
            )
        if owner:
            nemo_hooks.keep_as_last(owner, newest, self._trainer.strategy)
        kept = on_first_rank(lambda: _preserve(list(troubles)), directory)
        text = f"Resuming from {candidate}: {'; '.join(troubles.values())}. Nothing was deleted. {kept}"
        self._report(Alert("Fell back to the newest whole checkpoint", text))

    def _others(self, newest: str) -> tuple[list[str], dict[str, str]]:
        """Those to try, in order, and the damage of those that no longer tell their step."""
        candidates, troubles = [], {}
        for path, step in stored.finished(os.path.dirname(newest)).items():
            if os.path.realpath(path) == os.path.realpath(newest):
                continue
            try:
                if step is None:  # it may be newer than the one that loads, so it must not go unmentioned
                    self._way.check(path)
                candidates.append(path)
            except DamagedCheckpointError as error:
                troubles[path] = str(error)
        return candidates, troubles

    def _report(self, event: Event) -> None:
        """Logged with this run's saves: what it loads from may be another's directory."""
        home = getattr(self._trainer.checkpoint_callback, "dirpath", None)
        reporter.report(event, self._way.config, str(home or ""))


def _preserve(damaged: list[str]) -> str:
    try:
        aside = [stored.preserve(location) for location in damaged][-1]
    except OSError as error:
        return f"Copy the damaged files before NeMo rotates them out; linking them failed: {describe(error)}"
    return f"The damaged files are also linked in {aside}, where NeMo does not rotate them out."


def on_first_rank(action: Callable[[], T], location: str) -> T:
    """One rank looks, so that all agree, and the filesystem is asked once."""
    result, error = ranks.attempt(action) if ranks.rank() == 0 else (None, None)
    ranks.agree(error, doing=f"loading {location}", timeout=None, raises=LoadError)
    answer: Any = ranks.from_first(result)
    return answer
