"""Megatron Bridge's checkpoint manager, with every patch and private name of Bridge that we use.

Import this module, which lets Bridge build the class, and set
`CheckpointConfig(custom_manager_class="nemo_plugin.bridge.FastCheckpointManager")`.
"""

import functools
import os
import shutil
import time
from typing import Any

from megatron.bridge.training import checkpointing
from megatron.bridge.utils.instantiate_utils import register_allowed_target_prefix

from megatron_plugin.config import FastCkptConfig
from megatron_plugin.errors import DamagedCheckpointError
from megatron_plugin.format.metadata import DATA_SUFFIX
from megatron_plugin.format.trackers import STATE_TRACKER, Position
from megatron_plugin.notices import warn_once
from megatron_plugin.rebind import Overlay, rebound
from megatron_plugin.runs.checkup import run_config_problems
from megatron_plugin.runs.trackers import positions, read_tracker
from megatron_plugin.stores import files
from megatron_plugin.stores.filesystems import is_url
from megatron_plugin.strategies import compat
from megatron_plugin.strategies.load import FastLoadStrategy, load_common_state, load_whole
from megatron_plugin.strategies.queue import SaveQueue
from megatron_plugin.strategies.save import FastSaveStrategy
from megatron_plugin.timing.record import Alert, Event
from megatron_plugin.timing.reporter import reporter
from megatron_plugin.timing.sinks import to_tensorboard
from megatron_plugin.timing.stopwatch import load_record
from megatron_plugin.timing.timed_save import TimedSave

from . import stored
from .intercept import require
from .resume import on_first_rank

__all__ = ["FastCheckpointManager"]

_TRAIN_STATE = "train_state.pt"

register_allowed_target_prefix(f"{__name__}.")


class FastCheckpointManager(checkpointing.DefaultCheckpointManager):
    """Bridge's own save and load, with our writer, reader, queue and clock.

    Settings come from the `FAST_CKPT_*` variables and from the file that `FAST_CKPT_CONFIG` names.
    """

    def __init__(self, checkpoint_config: Any) -> None:
        super().__init__(checkpoint_config)
        self._config = FastCkptConfig()
        self._strategy = FastSaveStrategy(self._config)
        if self._config.keep:
            warn_once(
                "the keep setting is for Megatron-LM only; in Bridge, most_recent_k decides what is kept"
            )

    def save(self, ctx: Any, callback_manager: Any) -> None:
        state, options = ctx.state, self.checkpoint_config
        _attach_sinks(state)
        step = state.train_state.step
        path = checkpointing.get_checkpoint_name(options.save or "", step)
        timed = TimedSave(step, path, self._config, asynchronous=options.async_save)
        save = rebound(checkpointing.DefaultCheckpointManager.save, save_checkpoint=self._saving(timed))
        with timed.blocking():
            save(self, ctx, callback_manager)
        if timed.watch.phases.backend == "stock" and self._config.backend != "stock":
            warn_once("this kind of checkpoint is written by Bridge's own code, and only timed")
        if not options.async_save:
            timed.conclude()

    def load(self, ctx: Any) -> tuple[int, int]:
        _attach_sinks(ctx.state)
        try:
            return self._load_newest_whole(ctx)
        except DamagedCheckpointError as error:
            self._report(Alert("Resume failed", str(error)))
            reporter.flush_before_failing()
            raise

    def _load_newest_whole(self, ctx: Any) -> tuple[int, int]:
        options = self.checkpoint_config
        run = str(options.load or "")
        by_tracker = run and not is_url(run) and options.ckpt_step is None
        # With non-persistent checkpoints, Bridge weighs several trackers against each other.
        if not by_tracker or options.non_persistent_ckpt_type:
            return self._load(ctx)
        if not on_first_rank(lambda: files.exists(os.path.join(run, STATE_TRACKER)), run):
            return self._load(ctx)  # `load` names one checkpoint, or there is only `pretrained_checkpoint`
        named = None
        try:
            if named := on_first_rank(lambda: read_tracker(run, STATE_TRACKER), run):
                on_first_rank(lambda: _check(run, named), run)
            return self._load(ctx)
        except DamagedCheckpointError as error:
            troubles = [str(error)]
        if not self._config.fallback:
            raise DamagedCheckpointError(f"{troubles[0]}. Fallback is off")

        for position in on_first_rank(lambda: positions(run), run):
            if position == named or position.release:
                continue
            options.ckpt_step = position.iteration
            try:
                on_first_rank(functools.partial(_check, run, position), run)
                result = self._load(ctx)
            except DamagedCheckpointError as error:
                troubles.append(str(error))
                continue
            finally:
                options.ckpt_step = None
            text = f"Resuming from {position.name} in {run}: {'; '.join(troubles)}. Nothing was deleted."
            self._report(Alert("Fell back to the newest whole checkpoint", text))
            return result
        raise DamagedCheckpointError(f"there is no whole checkpoint in {run}: {'; '.join(troubles)}")

    def _load(self, ctx: Any) -> tuple[int, int]:
        started = time.monotonic()
        strategy = FastLoadStrategy(self._config, collective=True)
        stock, paths = require(checkpointing, "_load_global_dist_base_checkpoint"), []
        load_base = rebound(
            stock,
            TorchDistLoadShardedStrategy=lambda: strategy,
            dist_checkpointing=Overlay(
                compat.dist_checkpointing, load=load_whole, load_common_state_dict=load_common_state
            ),
        )

        def load_and_note(*args: Any, **kwargs: Any) -> Any:
            loaded = load_base(*args, **kwargs)
            paths.append(str(loaded[1]))
            return loaded

        # Bridge builds its load strategy by name, four calls down, so this one load patches the module.
        checkpointing._load_global_dist_base_checkpoint = load_and_note
        try:
            result = super().load(ctx)
        finally:
            checkpointing._load_global_dist_base_checkpoint = stock
        if paths:
            self._report(load_record(result[0], paths[-1], time.monotonic() - started, strategy.nbytes))
        return result

    def _report(self, event: Event) -> None:
        """Logged with this run's saves: what it loads from may be another's directory."""
        reporter.report(event, self._config, self.checkpoint_config.save or "")

    def _saving(self, timed: TimedSave) -> Any:
        """A copy of Bridge's `save_checkpoint` for this one save."""

        def save_shards(state: Any, directory: str, given: Any, **options: Any) -> Any:
            timed.path = str(directory)  # a non-persistent checkpoint goes elsewhere
            return self._strategy._save_whole(state, directory, given, timed.watch.phases, **options)

        def schedule(state: Any, request: Any) -> None:
            request.add_finalize_fn(timed)
            _our_queue(state).schedule_async_request(request)

        return rebound(
            checkpointing.save_checkpoint,
            dist_checkpointing=Overlay(compat.dist_checkpointing, save=save_shards),
            schedule_async_save=schedule,
            shutil=Overlay(shutil, copy=functools.partial(_copy, timed)),
        )


def _attach_sinks(state: Any) -> None:
    reporter.steps_are_iterations = True
    _ = state.wandb_logger  # Bridge starts its run on first use
    if writer := state.tensorboard_logger:
        reporter.attach("TensorBoard", functools.partial(to_tensorboard, writer=writer))


def _check(run: str, position: Position) -> None:
    """What can be seen without reading the shards, whose CRCs the load checks."""
    directory = os.path.join(run, position.name)
    stored.check_directory(directory, required=_TRAIN_STATE)  # Bridge writes it after the shards
    if problems := run_config_problems(directory):
        raise DamagedCheckpointError(f"{directory} is damaged: {problems[0]}")


def _our_queue(state: Any) -> SaveQueue:
    """In NVRx's queue, the first poll of our request would wait for the whole write."""
    queue = require(state, "_async_calls_queue")
    if not isinstance(queue, SaveQueue):
        stock, queue = queue, SaveQueue()
        queue._stock = stock  # it serves the requests that are not ours, and is closed with our queue
        state._async_calls_queue = queue
    return queue


def _copy(timed: TimedSave, source: str, target: str) -> None:
    """Bridge copies over the tracker that decides a resume in place, with nothing on storage yet."""
    if os.path.basename(target) != STATE_TRACKER or is_url(target):
        shutil.copy(source, target)
        return
    started = time.monotonic()
    files.sync_tree(os.path.dirname(source), skip_suffix=DATA_SUFFIX)
    with open(source, "rb") as file:
        files.replace_durably(target, file.read())
    timed.watch.phases.commit_s += time.monotonic() - started
