"""Sends Lightning's loads through the resume loop, and logs them."""

import os
import time
from collections.abc import Callable
from typing import Any

from megatron_plugin.distributed.ranks import Ranks
from megatron_plugin.errors import LoadError
from megatron_plugin.runs.choice import FALLBACK_OFF, NAMED, Choice, Wish
from megatron_plugin.runs.resume import NearerTier, resume
from megatron_plugin.timing.record import Alert
from megatron_plugin.timing.timed_save import size_on_storage
from megatron_plugin.util.paths import is_url
from megatron_plugin.util.threads import within

from . import nemo_hooks
from .preserve import preserve
from .saver import Saver


class Resume:
    """Both public methods are collective, and take the place of Lightning's, which they get as `original`."""

    def __init__(self, saver: Saver) -> None:
        self._saver, self._trainer = saver, saver.trainer
        self._chosen: str | None = None  # the location that the loop has checked, while it is being loaded
        self._started = 0.0

    def restore(self, original: Any, checkpoint_path: Any = None) -> None:
        saver, trainer, ranks = self._saver, self._trainer, Ranks()
        tier = saver.local_tier() if trainer.state.fn == "fit" else None
        if not checkpoint_path:
            is_wanted = nemo_hooks.wants_to_resume(trainer)
            self._restore_local(original, tier) if tier and is_wanted else original(checkpoint_path)
            return
        location, continues = saver.location(checkpoint_path), trainer.state.fn == "fit"
        # NeMo presets the path that it has found. One from `fit(ckpt_path=...)` is the user's.
        found = continues and str(trainer.ckpt_path) == str(checkpoint_path)
        owner = nemo_hooks.owner_of_found_checkpoint(trainer, location) if found else None
        no_fallback = None if saver.config.fallback else FALLBACK_OFF
        no_fallback = no_fallback if ranks.from_first(owner is not None) else NAMED
        saver.loader(original, checkpoint_path)

        def restore(path: Any) -> bool:
            original(path)
            return path is not checkpoint_path

        fell_back = self._through_loop(checkpoint_path, restore, no_fallback, continues=continues, tier=tier)
        if fell_back and owner:
            nemo_hooks.keep_as_last(owner, location, trainer.strategy)

    def load(self, original: Any, checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not checkpoint_path:
            return original(checkpoint_path, *args, **kwargs)
        saver, ranks = self._saver, Ranks()
        location, read = saver.location(checkpoint_path), saver.loader(original, checkpoint_path)

        def load(path: Any) -> Any:
            saver.bytes_read = 0
            result = read(path, *args, **kwargs)
            seconds = time.monotonic() - self._started
            step, size = self._on_first(lambda: self._step_and_size(location), location)
            nbytes = saver.bytes_read or (size if ranks.is_first else 0)
            saver.clock.report_load(step, location, seconds, nbytes, ranks, saver.run_directory)
            return result

        if location == self._chosen:
            return load(checkpoint_path)
        return self._through_loop(checkpoint_path, load, NAMED, continues=False)  # such as a base model

    def _restore_local(self, original: Any, tier: NearerTier) -> None:
        """Before the first shared save, only the nodes may have a checkpoint."""
        saver, self._started = self._saver, time.monotonic()

        def load(choice: Choice) -> None:
            self._chosen = choice.path
            try:
                original(choice.path)
            finally:
                self._chosen = None

        run = saver.catalog(saver.run_directory)
        assert run
        resume(run, Wish(), load, ranks=Ranks(), own=run, alert=self._alert, tier=tier)

    def _alert(self, alert: Alert) -> None:
        self._saver.clock.report(alert, self._saver.run_directory)

    def _through_loop(
        self,
        path: Any,
        load: Callable[[Any], Any],
        no_fallback: str | None,
        *,
        continues: bool,
        tier: NearerTier | None = None,
    ) -> Any:
        saver, location = self._saver, self._saver.location(path)

        def load_choice(choice: Choice | None) -> Any:
            if choice and choice.local_step:
                chosen: Any = choice.path
            else:
                chosen = path if not choice or choice.name == name else saver.resume_path(choice.path or "")
            outer, self._chosen = self._chosen, saver.location(chosen)
            try:
                return load(chosen)
            finally:
                self._chosen, self._started = outer, time.monotonic()

        self._started = time.monotonic()
        target = self._on_first(lambda: self._target(location), location)
        directory, name = os.path.split(target or "")
        if not (source := saver.catalog(directory)):
            return load_choice(None)
        return resume(
            source,
            Wish(name, no_fallback, continues, needs_crcs=lambda other: saver.needs_crcs(path, other)),
            load_choice,
            ranks=Ranks(),
            own=saver.catalog(saver.run_directory),
            alert=self._alert,
            tier=tier,
            preserve=preserve,
        )

    def _target(self, location: str) -> str | None:
        """The checkpoint to judge, which `save_last="link"` only points to. None if it can't be judged."""
        if is_url(location) or not self._saver.knows(location):
            return None
        real, directory = os.path.realpath(location), os.path.dirname(location)
        is_sibling = os.path.dirname(real) == os.path.realpath(directory)
        return os.path.join(directory, os.path.basename(real)) if is_sibling else location

    def _step_and_size(self, location: str) -> tuple[int, int]:
        directory, name = os.path.split(location)
        if not (catalog := self._saver.catalog(directory)):
            return 0, 0
        size = 0 if self._saver.bytes_read else size_on_storage(location, self._saver.config.timeout)
        return catalog.naming.step(catalog.run, name) or 0, size

    def _on_first(self, action: Callable[[], Any], location: str) -> Any:
        def bounded() -> Any:
            return within(self._saver.config.timeout, location, action)

        return Ranks().on_first(bounded, doing=f"loading {location}", raises=LoadError)
