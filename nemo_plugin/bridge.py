"""Megatron Bridge's checkpoint manager, with every patch and private name of Bridge that we use.

Import this module, which lets Bridge build the class, and set
`CheckpointConfig(custom_manager_class="nemo_plugin.bridge.FastCheckpointManager")`.
"""

import dataclasses
import functools
import inspect
import os
import time
from typing import Any

from megatron.bridge.training import checkpointing
from megatron.bridge.utils.instantiate_utils import register_allowed_target_prefix

from megatron_plugin.config import FastCkptConfig
from megatron_plugin.distributed.ranks import Ranks
from megatron_plugin.errors import LoadError
from megatron_plugin.local.save import LocalSave
from megatron_plugin.local.tier import LocalTier, start_tier
from megatron_plugin.mcore.bucket_access import check_saving_to, open_trainer
from megatron_plugin.mcore.estimate import expected_bytes
from megatron_plugin.mcore.local_publishing import LocalPublishing
from megatron_plugin.mcore.publishing import Publishing
from megatron_plugin.mcore.tiered import TieredCheckpointer
from megatron_plugin.patching import switch_state
from megatron_plugin.patching.intercept import intercept, require
from megatron_plugin.patching.rebind import check_can_rebind, rebound
from megatron_plugin.run.directory import Attempt, RunOptions, TrackedRun, wish_for
from megatron_plugin.runs.catalog import NON_PERSISTENT, Catalog
from megatron_plugin.runs.choice import NAMED, Choice, Wish
from megatron_plugin.runs.namings import MegatronNaming
from megatron_plugin.runs.resume import resume
from megatron_plugin.saving.reserving import reserve_for
from megatron_plugin.timing.reporter import reporter
from megatron_plugin.timing.sinks import to_tensorboard
from megatron_plugin.timing.timed_save import TimedSave
from megatron_plugin.util.notices import logger
from megatron_plugin.util.paths import absolute
from megatron_plugin.util.threads import within

__all__ = ["FastCheckpointManager"]

register_allowed_target_prefix(f"{__name__}.")

_CHECKPOINT_MODULES = (
    checkpointing.__name__,
    "megatron.bridge.training.utils.checkpoint_utils",
    "megatron.training.config.container",
    "megatron.training.utils.checkpoint_utils",
)


class FastCheckpointManager(checkpointing.DefaultCheckpointManager):
    """Bridge's own save and load, with our writer, reader, queue and clock.

    Settings come from the `FAST_CKPT_*` variables and from the file that `FAST_CKPT_CONFIG` names.
    """

    def __init__(self, checkpoint_config: Any) -> None:
        super().__init__(checkpoint_config)
        if checkpoint_config.custom_manager_class:
            switch_state.asked = True
        _let_our_warnings_through()
        self._config = FastCkptConfig()
        self._job_config: Any = None  # Bridge's whole configuration, which a manager is not given
        self._checkpointer = TieredCheckpointer(self._config)
        self._runs = functools.cache(functools.partial(TrackedRun, config=self._config))
        self._attempt: Attempt | None = None
        check_can_rebind(checkpointing.save_checkpoint, checkpointing)
        places = [checkpoint_config.save, checkpoint_config.non_persistent_global_ckpt_dir]
        sources = [checkpoint_config.load, checkpoint_config.pretrained_checkpoint]
        open_trainer(_CHECKPOINT_MODULES, [*places, *sources], self._config)
        writes_shards = (
            self._run.writes_shards
        )  # settings that can't work there fail now, not at the first save
        for place in places:
            check_saving_to(place, self._config, writes_shards=writes_shards)
        # Bridge calls these by name, several calls down, and for PEFT's base model without its manager.
        intercept(checkpointing, "_load_global_dist_base_checkpoint", self._load_base)
        intercept(checkpointing, "_resolve_checkpoint_iteration", self._persistent_position)
        intercept(checkpointing, "_get_non_persistent_iteration", self._non_persistent_step)
        intercept(checkpointing, "_load_base_checkpoint", self._find_base)
        self._local: LocalSave | None = None  # while the save that Bridge is making is a local one
        self._last_saved: int | None = None
        from megatron.bridge.training import pretrain, setup, train

        intercept(pretrain, "train", self._train)
        if self._config.local_dir:
            intercept(train, "checkpoint_and_decide_exit", self._after_step)
            intercept(setup, "_should_load_checkpoint", self._should_load)

    def save(self, ctx: Any, callback_manager: Any) -> None:
        _attach_sinks(ctx.state)
        step, directory = ctx.state.train_state.step, self.checkpoint_config.save
        path = checkpointing.get_checkpoint_name(directory or "", step)
        with self._checkpointer.clock.timing(step, path, run_directory=directory) as timed:
            self._last_saved, publishing = step, Publishing(timed, self._run, vars(checkpointing))
            if self._local:
                publishing = LocalPublishing(timed, self._run, vars(checkpointing), self._local)
                ctx = dataclasses.replace(ctx, non_persistent_ckpt=False)
            save = rebound(
                checkpointing.DefaultCheckpointManager.save,
                save_checkpoint=self._save_checkpoint(timed, publishing),
            )
            with timed.surviving():
                with publishing.sharing_failures():
                    save(self, ctx, callback_manager)
                if not timed.watch.asynchronous:
                    publishing.finish(None)

    def load(self, ctx: Any) -> tuple[int, int]:
        _attach_sinks(ctx.state)
        self._job_config = ctx.state.cfg
        checkpointer, ranks, started = self._checkpointer, Ranks(), time.monotonic()
        log_directory, stock_load = self.checkpoint_config.save, super().load

        def load(choice: Choice | None) -> tuple[int, int]:
            self._attempt = attempt = Attempt(catalog, choice) if catalog and choice else None
            checkpointer.bytes_read, checkpointer.last_loaded = 0, None
            try:
                result = stock_load(ctx)
            finally:
                self._attempt = None
            if attempt:
                attempt.check_was_loaded(wish)
            return result

        catalog, wish = self._source(ranks)
        alert = functools.partial(checkpointer.clock.report, run_directory=log_directory)
        own = self._run.catalog
        result = (
            resume(catalog, wish, load, ranks=ranks, own=own, alert=alert, tier=self._tier)
            if catalog
            else load(None)
        )
        if path := checkpointer.last_loaded:
            seconds, nbytes = time.monotonic() - started, checkpointer.bytes_read
            checkpointer.clock.report_load(result[0], path, seconds, nbytes, ranks, log_directory)
        return result

    @functools.cached_property
    def _tier(self) -> LocalTier | None:
        """Collective at its first use."""
        if not self._config.local_dir:
            return None
        return start_tier(
            self._checkpointer,
            self._run.catalog,
            writes_shards=self._run.writes_shards,
            trains=not self._job_config.validation.skip_train,
            last_step=lambda: self._job_config.train.train_iters,
        )

    def _train(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        options, given = self.checkpoint_config, inspect.signature(original).bind(*args, **kwargs).arguments
        if given["checkpoint_manager"] is not self or not options.save:
            return original(*args, **kwargs)
        self._job_config = given["global_state"].cfg
        nbytes = expected_bytes(given["model"], options.save_optim)
        if self._tier:
            self._tier.expect(nbytes)
        if self._run.writes_shards:
            reserve_for(self._checkpointer, given["model"], nbytes, asynchronous=options.async_save)
        return original(*args, **kwargs)

    def _after_step(self, original: Any, *args: Any, **kwargs: Any) -> bool:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if given["checkpoint_manager"] is not self:
            return original(*args, **kwargs)
        self._job_config = given["state"].cfg
        if self._tier:
            self._tier.take_over()
        exits, step = original(*args, **kwargs), given["state"].train_state.step
        if self._tier and not exits and step != self._last_saved:
            given.pop("callback_manager", None)  # its callbacks expect a checkpoint in `save`
            self._local = self._tier.save_at(step)
            try:
                if self._local:
                    original.__globals__["save_checkpoint_and_time"](**given, non_persistent_ckpt=True)
            finally:
                self._local = None
        return exits

    def _should_load(self, original: Any, config: Any, *more: Any) -> bool:
        """Before the first shared save, only the nodes may have a checkpoint."""
        options, self._job_config = self.checkpoint_config, config
        is_plain = config.peft is None and options.load and not options.exit_on_missing_checkpoint
        return original(config, *more) or bool(is_plain and self._tier)

    def _find_base(self, original: Any, load_dir: Any, *args: Any, **kwargs: Any) -> Any:
        if not (local := self._attempt and self._attempt.local_directory):
            return original(load_dir, *args, **kwargs)
        loaded = original(local, *args, **kwargs)
        # The data loader's state is in the shared directory.
        require(checkpointing, "_record_dataloader_state_dir")(kwargs.get("checkpointing_context"), load_dir)
        return loaded

    @property
    def _run(self) -> TrackedRun:
        return self._runs(self._run_options(self.checkpoint_config.save))

    def _run_options(self, directory: str | None, non_persistent: str | None = None) -> RunOptions:
        options = self.checkpoint_config
        return RunOptions(
            directory,
            MegatronNaming(),
            has_non_persistent=options.non_persistent_ckpt_type == "global",
            non_persistent_directory=options.non_persistent_global_ckpt_dir or non_persistent,
            retain_interval=options.save_retain_interval,
            format=options.ckpt_format,
        )

    def _save_checkpoint(self, timed: TimedSave, publishing: Publishing) -> Any:
        """A copy of Bridge's `save_checkpoint` for this one save."""
        queue = self._checkpointer.queue

        def schedule(state: Any, request: Any) -> None:
            # In NVRx's queue, the first poll of our request would wait for the whole write.
            if (stock := require(state, "_async_calls_queue")) is not queue:
                queue.take_over(stock)
                state._async_calls_queue = queue
            publishing.finish(request)
            timed.conclude_with(request)
            queue.schedule_async_request(request)

        return rebound(
            checkpointing.save_checkpoint,
            schedule_async_save=schedule,
            get_checkpoint_run_config_filename=publishing.run_config_aside(
                checkpointing.get_checkpoint_run_config_filename
            ),
            **{"dist_checkpointing": self._checkpointer.as_dist_checkpointing()} | publishing.replacements(),
        )

    def _source(self, ranks: Ranks) -> tuple[Catalog | None, Wish]:
        """The run that Bridge is about to load from, and what it asks of it."""
        options, timeout = self.checkpoint_config, self._config.timeout
        directory, is_one, non_persistent = ranks.on_first(
            lambda: within(timeout, str(options.load), self._find_source),
            doing=f"resuming from {options.load}",
            raises=LoadError,
        )
        resumes = directory == options.load and not options.finetune
        if is_one:
            parent, name = os.path.split(absolute(directory))
            return RunOptions(parent, MegatronNaming()).catalog(timeout), Wish(name, NAMED, resumes)
        wish = wish_for(options.ckpt_step, resumes=resumes, config=self._config)
        return self._run_options(directory, non_persistent).catalog(timeout), wish

    def _find_source(self) -> tuple[Any, bool, str | None]:
        """The directory, whether it is one checkpoint, and where the newest non-persistent one is."""
        options, exists = self.checkpoint_config, checkpointing.checkpoint_exists
        has_non_persistent = require(checkpointing, "_has_global_non_persistent_checkpoint")
        is_hf, directory = checkpointing.is_hf_checkpoint_dir, options.load
        resumable = exists(directory) or is_hf(directory) or has_non_persistent(directory, options)
        if options.pretrained_checkpoint is not None and not resumable:
            directory = options.pretrained_checkpoint
        if is_hf(directory):
            return None, False, None
        places = [os.path.join(root, NON_PERSISTENT) for root in (options.save, directory) if root]
        newest = max(places, key=self._tracked_in, default=None)  # Bridge looks in both
        return directory, checkpointing.is_checkpoint_iteration_directory(directory), newest

    def _tracked_in(self, directory: str) -> str:
        catalog = RunOptions(directory, MegatronNaming()).catalog(self._config.timeout)
        return (catalog and catalog.tracked().newest) or ""

    def _load_base(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        return rebound(
            original,
            TorchDistLoadShardedStrategy=self._checkpointer.load_strategy,
            dist_checkpointing=self._checkpointer.as_dist_checkpointing(),
        )(*args, **kwargs)

    def _persistent_position(self, original: Any, load_dir: Any, ckpt_step_override: Any) -> tuple[int, bool]:
        position = self._attempt.position(load_dir) if self._attempt and load_dir else None
        return position or original(load_dir, ckpt_step_override)

    def _non_persistent_step(self, original: Any, directory: str, kind: Any = None, *more: Any) -> int:
        if not self._attempt or kind != "global":
            return original(directory, kind, *more)
        return (self._attempt.position(directory) or (-1, False))[0]


def _let_our_warnings_through() -> None:
    """By default Bridge drops the warnings of every logger, but ours say which promise is off."""
    logger.filters = [each for each in logger.filters if getattr(each, "__name__", "") != "warning_filter"]


def _attach_sinks(state: Any) -> None:
    reporter.steps_are_iterations = True
    _ = state.wandb_logger  # Bridge starts its run on first use
    if writer := state.tensorboard_logger:
        reporter.attach("TensorBoard", functools.partial(to_tensorboard, writer=writer))
