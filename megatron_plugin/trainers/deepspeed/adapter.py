"""Tells a `TrainerRun` where and when one DeepSpeed engine saves and loads."""

import functools
import os
from typing import Any

from ...distributed.ranks import Ranks
from ...engine.resources import shared_resources
from ...errors import LoadError
from ...format.trackers import DEEPSPEED_TRACKER
from ...patching.arguments import by_name
from ...run.directory import RunOptions
from ...run.file_step import FileStep, Returns
from ...run.open_step import open_step
from ...run.trainer_run import TrainerRun
from ...runs.choice import NAMED, Choice, ResumeRequest
from ...runs.namings import DeepSpeedNaming
from ...runs.steps import step_and_run, step_directory
from ...stores.unsynced import UnsyncedStore
from ...timing.clock import Clock
from ...util.notices import warn_once
from ...util.paths import absolute, is_url
from ..shared import is_already_checked, when_to_return
from . import live_state
from .engine import LoadingEngine, SavingEngine, using

_NAMING = DeepSpeedNaming()
_NO_LOCAL_TIER = "DeepSpeed learns a script's own state, such as its place in the data, only when that saves"
_WRAPPED = "another trainer, which has no adapter, gives DeepSpeed a new directory for each step"
_OF_THE_OPTIMIZER = "optim_states.pt"
_ACCELERATES_TAG = "pytorch_model"
_OPTIMIZER_BYTES = 12  # for each weight: a copy in fp32, and two moments


class DeepSpeedAdapter:
    """`save` and `load` stand in for the engine's own methods, which they get as `original`."""

    def __init__(self, clock: Clock) -> None:
        self._options = RunOptions(None, _NAMING, why_no_local_tier=_NO_LOCAL_TIER)
        self.run = TrainerRun(lambda: self._options, clock, shared_resources(clock.config))

    def prepare(self, engine: Any) -> None:
        """Call it once the engine has its optimizer. It makes no collective."""
        if not engine.optimizer:
            return
        self.run.note_training()  # This says that there is no local tier.
        weights = [weight for weight in engine.module.parameters() if weight.requires_grad]
        count = sum(getattr(weight, "ds_numel", weight.numel()) for weight in weights)
        shares = engine.dp_world_size if engine.zero_optimization() else 1
        nbytes = count * _OPTIMIZER_BYTES // shares + sum(w.numel() * w.element_size() for w in weights)
        if self.run.config.asynchronous == "on":
            self.run.reserve([engine.module], nbytes)

    def save(self, original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
        given = by_name(original, (engine, *args), kwargs)
        del given["self"]
        save_dir, tag = given["save_dir"], given.get("tag")
        if (outer := open_step()) and outer.holds(os.path.join(save_dir or "", "any")):  # Hugging Face's
            with using(SavingEngine, outer, engine):
                return original(engine, **given)
        if not save_dir or tag == "" or is_url(save_dir):
            return original(engine, **given)
        tag = _NAMING.name(engine.global_steps) if tag is None else str(tag)
        path, log_directory = self._enter(save_dir, tag)
        obstacle = None if self._options.directory else _WRAPPED
        if obstacle and self.run.config.keep:
            warn_once(f"the keep setting does nothing here: {obstacle}")
        returns = when_to_return(self.run.config, obstacle, Returns.READABLE)
        with self.run.file_step(engine.global_steps, path, returns, log_directory=log_directory) as files:
            if given.get("save_latest", True):
                self._move_tracker(files, engine, save_dir, tag)
            if files.is_active:
                files.when_durable.append(functools.partial(self.run.directory.note_saved, path))
            with using(SavingEngine, files, engine):
                return original(engine, **given | {"tag": tag, "save_latest": False})

    def load(self, original: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
        given = by_name(original, (engine, *args), kwargs)
        del given["self"]
        load_dir, asked = given["load_dir"], given.get("tag")
        if is_url(load_dir) or is_already_checked(load_dir) or engine.load_universal_checkpoint():
            if not is_already_checked(load_dir):
                self.run.cannot_check_resume("DeepSpeed loads a URL or a universal checkpoint by itself")
            return original(engine, **given)
        tag, exists = Ranks().on_first(lambda: _look_up(load_dir, asked), doing="resuming", raises=LoadError)
        if asked is not None and not exists:  # DeepSpeed has its own answer to that.
            return original(engine, **given)
        _, log_directory = self._enter(load_dir, tag)
        needs_optimizer = not given.get("load_module_only") or engine.zero_optimization_partition_weights()

        def is_own(file: str) -> bool:
            """Other ranks read the weights too, which the page cache should then serve."""
            if file.endswith(_OF_THE_OPTIMIZER) and engine.zero_optimization():
                own = engine._get_zero_ckpt_name(load_dir, "")
                return os.path.basename(file) == os.path.basename(own)
            return Ranks().size == 1

        def load_choice(choice: Choice | None) -> Any:
            chosen = choice.name if choice else tag
            if not chosen or not (choice or exists):
                return original(engine, **given)
            path = os.path.join(absolute(load_dir), chosen)
            files = self.run.check_files(
                path, lambda file: needs_optimizer or _OF_THE_OPTIMIZER not in file, is_kept=is_own
            )
            with using(LoadingEngine, files, engine):
                return original(engine, **given | {"tag": chosen})

        source = RunOptions(absolute(load_dir), _NAMING)
        # Who takes only the weights may have deleted the rest, and must not get another step's unnoticed.
        if given.get("load_module_only") or not given.get("load_optimizer_states", True) or "/" in tag:
            source, request = RunOptions(None, _NAMING), ResumeRequest()
        else:
            request = source.request(None, self.run.config) if asked is None else ResumeRequest(tag, NAMED)
        result = self.run.resume(load_choice, request, source=source, log_directory=log_directory)
        if reason := live_state.why_not(engine):
            self.run.cannot_check_resume(reason)
        self.run.check_resume(lambda load: live_state.ask(engine, load.path, given))
        return result

    def _move_tracker(self, files: FileStep, engine: Any, save_dir: Any, tag: str) -> None:
        durably = functools.partial(engine._write_latest_tag, save_dir, tag)
        if not files.is_active or files.returns is not Returns.READABLE:
            files.when_visible.append(durably)
            return
        # An fsync now would make many disks flush all of the step first.
        run = UnsyncedStore(save_dir, self.run.config.timeout, prefers_direct=False)
        files.when_visible.append(lambda: run.write(DEEPSPEED_TRACKER, tag.encode()))
        files.when_durable.append(durably)

    def _enter(self, directory: Any, tag: str) -> tuple[str, str]:
        """Return the tag's path, and the directory for the log."""
        directory = absolute(directory)
        path, log_directory = os.path.join(directory, tag), directory
        step = step_directory(os.path.join(directory, tag or "any"))
        names_the_step = step is not None and step.path == directory
        # Under Lightning, Accelerate and others, the directory is the step.
        if names_the_step or directory.endswith(".ckpt") or tag.startswith(_ACCELERATES_TAG):
            log_directory = step_and_run(directory)[1] if names_the_step else os.path.dirname(directory)
        is_run = log_directory == directory
        self._options = RunOptions(directory if is_run else None, _NAMING, why_no_local_tier=_NO_LOCAL_TIER)
        return path, log_directory


def _look_up(directory: Any, tag: object) -> tuple[str, bool]:
    """The tag that DeepSpeed by itself would load, which is empty if there is none, and whether it exists."""
    if tag is None:
        try:
            with open(os.path.join(directory, DEEPSPEED_TRACKER), errors="replace") as file:
                tag = file.read(4096).strip().replace("\0", "")
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            tag = ""
    return str(tag), bool(str(tag)) and os.path.isdir(os.path.join(directory, str(tag)))
