"""Sends Lightning's loads through the run, which checks and logs them."""

import os
from collections.abc import Callable
from typing import Any

from ...distributed.ranks import Ranks
from ...errors import LoadError
from ...run.directory import RunOptions
from ...runs.choice import FALLBACK_OFF, NAMED, Choice, ResumeRequest
from ...runs.namings import NemoNaming
from ...stores import store_at
from ...timing.timed_save import size_on_storage
from ...util.paths import is_url
from ...util.threads import within
from . import WANTS_LATEST
from .saver import Saver


class Resume:
    """Both public methods are collective, and take the place of Lightning's, which they get as `original`."""

    def __init__(self, saver: Saver) -> None:
        self._saver, self._trainer, self._run = saver, saver.trainer, saver.run
        self._chosen: str | None = None  # the location that the run has checked, while it is being loaded

    def restore(self, original: Any, checkpoint_path: Any = None) -> None:
        if checkpoint_path or self._run.config.local_dir:
            self._saver.loader(original, checkpoint_path or "")
        self._run.wait()
        if not checkpoint_path and self._wants_latest:
            checkpoint_path = self._on_first(self._lost_last, "the last checkpoint")
        has_local_tier = self._continues and self._run.has_local_tier
        if checkpoint_path:
            self._restore_from(original, checkpoint_path)
        elif has_local_tier and self._wants_to_resume():
            # Before the first shared save, only the nodes may have a checkpoint.
            self._run.resume(
                lambda choice: self._load_chosen(original, choice and choice.path), ResumeRequest()
            )
        else:
            original(checkpoint_path)

    def load(self, original: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not checkpoint_path:
            return original(checkpoint_path, *args, **kwargs)
        self._run.wait()
        location, read = self._saver.location(checkpoint_path), self._saver.loader(original, checkpoint_path)

        def load(path: Any) -> Any:
            result, attempt = read(path, *args, **kwargs), self._run.loading
            assert attempt
            is_measured = bool(attempt.bytes_read)
            attempt.step, size = self._on_first(lambda: self._step_and_size(location, is_measured), location)
            self._run.note_load(location, size if Ranks().is_first else 0)
            return result

        if location == self._chosen:
            return load(checkpoint_path)
        return self._through_run(checkpoint_path, load, NAMED, continues=False)  # such as a base model

    @property
    def _continues(self) -> bool:
        return self._trainer.state.fn == "fit"

    def _wants_to_resume(self) -> bool:
        """Whether the job has looked for a checkpoint, and found none."""
        return False

    def _restore_from(self, original: Any, checkpoint_path: Any) -> None:
        """If the user has named the checkpoint, no other takes its place."""
        no_fallback = NAMED if not self._wants_latest else None if self._run.config.fallback else FALLBACK_OFF
        self._through_run(checkpoint_path, original, no_fallback, continues=self._continues)

    @property
    def _wants_latest(self) -> bool:
        return self._continues and getattr(self._trainer._checkpoint_connector, WANTS_LATEST, False)

    def _lost_last(self) -> str | None:
        """The path of a `last.ckpt` that we have committed and that is gone, beside others that are not."""
        catalog = self._run.directory.catalog
        if not catalog or not catalog.naming.names(catalog.run):
            return None
        head = catalog.recorded().head
        return catalog.path(head) if head and head.startswith("last") else None

    def _through_run(
        self, path: Any, load: Callable[[Any], Any], no_fallback: str | None, *, continues: bool, **more: Any
    ) -> Any:
        """`more` goes to `TrainerRun.resume`."""
        saver, location = self._saver, self._saver.location(path)
        directory, name = os.path.split(self._on_first(lambda: self._target(location), location) or "")

        def load_choice(choice: Choice | None) -> Any:
            if choice and choice.local_step:
                return self._load_chosen(load, choice.path)
            if choice and choice.name != name:
                return self._load_chosen(load, saver.resume_path(choice.path or ""))
            return self._load_chosen(load, path)

        request = ResumeRequest(name, no_fallback, continues, lambda other: saver.needs_crcs(path, other))
        source, is_checked = RunOptions(directory, NemoNaming()), self._continues
        return self._run.resume(load_choice, request, source=source, is_checked=is_checked, **more)

    def _load_chosen(self, load: Callable[[Any], Any], path: Any) -> Any:
        outer, self._chosen = self._chosen, path and self._saver.location(path)
        try:
            return load(path)
        finally:
            self._chosen = outer

    def _target(self, location: str) -> str | None:
        """The checkpoint to judge, which `save_last="link"` only points to. None if it can't be judged."""
        is_lost = self._wants_latest and not os.path.lexists(location)
        if is_url(location) or not (is_lost or self._saver.knows(location)):
            return None
        real, directory = os.path.realpath(location), os.path.dirname(location)
        is_sibling = os.path.dirname(real) == os.path.realpath(directory)
        return os.path.join(directory, os.path.basename(real)) if is_sibling else location

    def _step_and_size(self, location: str, is_measured: bool) -> tuple[int, int]:
        directory, name = os.path.split(location)
        if is_url(location) or not (store := store_at(directory, self._saver.config.timeout)):
            return 0, 0
        size = 0 if is_measured else size_on_storage(location, self._saver.config.timeout)
        return NemoNaming().step(store, name) or 0, size

    def _on_first(self, action: Callable[[], Any], location: str) -> Any:
        def bounded() -> Any:
            return within(self._saver.config.timeout, location, action)

        return Ranks().on_first(bounded, doing=f"loading {location}", raises=LoadError)
