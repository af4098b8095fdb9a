"""Megatron's `load_checkpoint`, run with our reader, and again from an older checkpoint after damage."""

import os
import time
from typing import Any

from .. import ranks
from ..config import FastCkptConfig
from ..errors import DamagedCheckpointError, LoadError
from ..format.trackers import STATE_TRACKER, TEXT_TRACKER, Position
from ..rebind import Overlay, rebound
from ..runs.trackers import read_tracker
from ..stores.filesystems import is_url
from ..strategies import compat
from ..strategies.load import FastLoadStrategy, load_common_state, load_whole
from ..timing.record import Alert
from ..timing.reporter import reporter
from ..timing.stopwatch import load_record
from . import resume, retention
from .saving import attach_sinks

_NON_PERSISTENT = "non_persistent"


class Loading:
    """Each public method takes the place of one of Megatron's functions, which it gets as `original`."""

    def __init__(self, config: FastCkptConfig) -> None:
        self.arguments: Any = None
        self._config = config
        self._rejected: dict[str, str] = {}
        self._choices: dict[str, resume.Choice] = {}  # Megatron asks several times in one load
        self._lost: dict[str, DamagedCheckpointError] = {}  # directories without a whole checkpoint
        self._loading = False
        self._whole_world = True
        self._explicit_step = False
        self._loaded: tuple[int, str, FastLoadStrategy] | None = None

    def load_checkpoint(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        attach_sinks()
        started = time.monotonic()
        # A subgroup that loads alone can't join the world's collectives.
        self._whole_world = kwargs.get("checkpoint_group") is None
        self._loading, self._rejected = True, {}
        try:
            result = self._load_newest_whole(lambda: original(*args, **kwargs))
        except DamagedCheckpointError as error:
            self._alert("Resume failed", str(error), next(iter(self._choices), None))
            reporter.flush_before_failing()
            raise
        finally:
            self._loading = False
            choices, self._choices = self._choices, {}
        seconds = time.monotonic() - started
        for run_directory, choice in choices.items():
            if choice.fell_back:
                text = f"Resuming from {self._source(choices)}: {'; '.join(choice.notes)}"
                self._alert(
                    "Fell back to the newest whole checkpoint", f"{text}. Nothing was deleted.", run_directory
                )
            elif choice.notes:
                self._alert("Check the checkpoint trackers", "; ".join(choice.notes), run_directory)
        if self._loaded and self._whole_world:
            step, path, strategy = self._loaded
            reporter.report(
                load_record(step, path, seconds, strategy.nbytes),
                self._config,
                self._log_home(os.path.dirname(path)),
            )
        return result

    def load_base(
        self,
        original: Any,
        load_dir: str,
        args: Any,
        rank0: bool,
        state: Any,
        iteration: int,
        release: bool,
        *more: Any,
        **kwargs: Any,
    ) -> Any:
        """Megatron builds its load strategy here by name, and has no hook for another."""
        strategy = FastLoadStrategy(self._config, collective=self._whole_world)

        def make_strategy(**options: Any) -> Any:
            if "stream_ckpt_dequant" in options:
                strategy.stream_ckpt_dequant = options["stream_ckpt_dequant"]
            return strategy

        if not rank0:
            self._loaded = (iteration, os.path.join(load_dir, Position(iteration, release).name), strategy)
        load = rebound(
            original,
            TorchDistLoadShardedStrategy=make_strategy,
            dist_checkpointing=Overlay(
                compat.dist_checkpointing,
                load=load_whole,
                load_common_state_dict=lambda directory, **options: load_common_state(directory),
            ),
        )
        return load(load_dir, args, rank0, state, iteration, release, *more, **kwargs)

    def read_text_tracker(self, original: Any, tracker_filename: str) -> tuple[int, bool]:
        if is_url(tracker_filename):
            return original(tracker_filename)
        run_directory = os.path.dirname(tracker_filename)
        optional = os.path.basename(run_directory) == _NON_PERSISTENT or run_directory == getattr(
            self.arguments, "non_persistent_global_ckpt_dir", None
        )
        if not optional and (step := getattr(self.arguments, "ckpt_step", None)):
            return self._explicit(run_directory, step)
        return self._choose(run_directory, (TEXT_TRACKER,), optional=optional)

    def read_frozen_progress(self, original: Any, save_dir: str | None) -> int:
        """With --freeze-all-layers, the tracker counts steps and names no checkpoint."""
        if save_dir is None or is_url(save_dir):
            return original(save_dir)
        position = read_tracker(save_dir, TEXT_TRACKER)
        return position.iteration if position else 0

    def resolve_iteration(
        self, original: Any, load_dir: str | None, *, ckpt_step: int | None = None
    ) -> tuple[int, bool, str]:
        if load_dir is None or is_url(load_dir):
            return original(load_dir, ckpt_step=ckpt_step)
        found = (
            self._explicit(load_dir, ckpt_step)
            if ckpt_step
            else self._choose(load_dir, (STATE_TRACKER, TEXT_TRACKER))
        )
        return *found, os.path.join(load_dir, TEXT_TRACKER)

    def _load_newest_whole(self, load: Any) -> Any:
        while True:
            self._choices, self._lost, self._loaded, self._explicit_step = {}, {}, None, False
            try:
                return load()
            except DamagedCheckpointError as error:
                may_retry = self._config.fallback and self._whole_world and not self._explicit_step
                if not (may_retry and self._loaded) or os.path.realpath(self._loaded[1]) in self._rejected:
                    raise
                self._rejected[os.path.realpath(self._loaded[1])] = str(error)
                retention.damaged.add(os.path.realpath(self._loaded[1]))
            finally:
                # Megatron has taken the loss for a run that never saved, and would start from step 0.
                if self._lost and not (self._explicit_step or self._has_a_checkpoint()):
                    raise next(iter(self._lost.values()))

    def _has_a_checkpoint(self) -> bool:
        pretrained = getattr(self.arguments, "pretrained_checkpoint", None)
        return any(
            choice.position and not choice.position.release and directory != pretrained
            for directory, choice in self._choices.items()
        )

    def _source(self, choices: dict[str, resume.Choice]) -> str:
        """What was loaded. Of the legacy format, we only know what we chose."""
        chosen = (os.path.join(home, c.position.name) for home, c in choices.items() if c.position)
        return self._loaded[1] if self._loaded else next(chosen, "the step that was asked for")

    def _explicit(self, run_directory: str, step: int) -> Position:
        self._explicit_step = True
        self._on_first_rank(run_directory, lambda: resume.require_whole(run_directory, Position(step)))
        return Position(step)

    def _choose(
        self, run_directory: str, trackers: tuple[str, ...], *, optional: bool = False
    ) -> tuple[int, bool]:
        """Megatron asks for the `optional` non-persistent checkpoints first. Either kind may stand in."""
        try:
            choice = self._choices.get(run_directory) or self._on_first_rank(
                run_directory,
                lambda: resume.choose(
                    run_directory, trackers=trackers, rejected=self._rejected, fallback=self._config.fallback
                ),
            )
        except DamagedCheckpointError as error:
            if not (self._config.fallback and (optional or self._has_a_checkpoint())):
                raise
            self._lost[run_directory] = error
            choice = resume.Choice(None, [str(error)], fell_back=True)
        retention.damaged.update(choice.unusable)
        if self._loading:
            self._choices[run_directory] = choice
        return choice.position or (-1, False)

    def _on_first_rank(self, run_directory: str, action: Any) -> Any:
        """One rank looks, so that all agree, and the filesystem is asked once."""
        if not self._whole_world:
            return action()
        result, error = ranks.attempt(action) if ranks.rank() == 0 else (None, None)
        ranks.agree(error, doing=f"resuming from {run_directory}", timeout=None, raises=LoadError)
        return ranks.from_first(result)

    def _log_home(self, run_directory: str | None) -> str:
        """Loads are logged with this run's saves: what it loads from may be another's directory."""
        return (getattr(self.arguments, "save", None) if self.arguments else run_directory) or ""

    def _alert(self, title: str, text: str, run_directory: str | None) -> None:
        reporter.report(Alert(title, text), self._config, self._log_home(run_directory))
