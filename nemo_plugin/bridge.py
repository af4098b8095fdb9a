"""Megatron Bridge's checkpoint manager, with every patch and private name of Bridge that we use.

Import this module, which lets Bridge build the class, and set
`CheckpointConfig(custom_manager_class="nemo_plugin.bridge.FastCheckpointManager")`.
"""

import dataclasses
import functools
import inspect
import os
from typing import Any

from megatron.bridge.training import checkpointing
from megatron.bridge.utils.instantiate_utils import register_allowed_target_prefix

from megatron_plugin.config import FastCkptConfig
from megatron_plugin.distributed.ranks import Ranks
from megatron_plugin.errors import LoadError
from megatron_plugin.mcore.run import MegatronRun
from megatron_plugin.patching import switch_state
from megatron_plugin.patching.arguments import by_name
from megatron_plugin.patching.patch import patch
from megatron_plugin.patching.rebind import rebound
from megatron_plugin.run.directory import RunOptions
from megatron_plugin.run.step import Step
from megatron_plugin.runs.catalog import NON_PERSISTENT
from megatron_plugin.runs.choice import NAMED, ResumeRequest
from megatron_plugin.runs.namings import MegatronNaming
from megatron_plugin.timing.clock import Clock
from megatron_plugin.timing.wandb_service import survive_service_exit
from megatron_plugin.timing.wandb_sink import active_run
from megatron_plugin.util.notices import logger
from megatron_plugin.util.paths import absolute
from megatron_plugin.util.threads import within

from . import bridge_live_state
from .bridge_needs import check_bridge

__all__ = ["FastCheckpointManager"]

register_allowed_target_prefix(f"{__name__}.")

_CHECKPOINT_MODULES = [
    checkpointing.__name__,
    "megatron.bridge.training.utils.checkpoint_utils",
    "megatron.training.config.container",
    "megatron.training.utils.checkpoint_utils",
]


class FastCheckpointManager(checkpointing.DefaultCheckpointManager):
    """Runs Bridge's own save and load with our writer and reader, and logs both.

    Bridge builds the manager, so settings come from the `FAST_CKPT_*` variables and from the file that
    `FAST_CKPT_CONFIG` names. A failed save raises `SaveError` on every rank and moves no tracker. A resume
    does not fall back from `ckpt_step`, `pretrained_checkpoint`, or a `load` that is an `iter_*` directory
    or comes with `finetune`.

    Args:
        checkpoint_config: Bridge's `CheckpointConfig`.

    Example:
        import nemo_plugin.bridge  # This adds the module to Bridge's allow-list.

        config.checkpoint.custom_manager_class = "nemo_plugin.bridge.FastCheckpointManager"
    """

    def __init__(self, checkpoint_config: Any) -> None:
        check_bridge()
        super().__init__(checkpoint_config)
        if checkpoint_config.custom_manager_class:
            switch_state.asked = True
        _let_our_warnings_through()
        self._job_config: Any = None  # Bridge's whole configuration, which a manager is not given
        self._run = MegatronRun(
            lambda: self._run_options(self.checkpoint_config.save), Clock(FastCkptConfig())
        )
        sources = [checkpoint_config.load, checkpoint_config.pretrained_checkpoint]
        self._run.reach_buckets(_CHECKPOINT_MODULES, sources, saves=True)
        # Bridge calls these by name, several calls down, and for PEFT's base model without its manager.
        patch(checkpointing, "_load_global_dist_base_checkpoint", self._run.load_base)
        patch(checkpointing, "_resolve_checkpoint_iteration", self._persistent_position)
        patch(checkpointing, "_get_non_persistent_iteration", self._non_persistent_step)
        patch(checkpointing, "_load_base_checkpoint", self._find_base)
        from megatron.bridge.training import pretrain, setup, train

        patch(pretrain, "train", self._train)
        if self._run.config.check_resume and hasattr(train, "train_step"):
            patch(train, "train_step", self._train_step)
        if self._run.config.local_dir:
            patch(train, "checkpoint_and_decide_exit", self._after_step)
            patch(setup, "_should_load_checkpoint", self._should_load)

    def save(self, ctx: Any, callback_manager: Any) -> None:
        self._attach_sinks(ctx.state)
        with self._run.step(ctx.state.train_state.step) as step:
            if step.is_local:
                ctx = dataclasses.replace(ctx, non_persistent_ckpt=False)
            schedule = functools.partial(self._schedule, step)
            with self._run.publishing(checkpointing.save_checkpoint, schedule) as ours:
                save = rebound(checkpointing.DefaultCheckpointManager.save, save_checkpoint=ours)
                save(self, ctx, callback_manager)

    def load(self, ctx: Any) -> tuple[int, int]:
        self._attach_sinks(ctx.state)
        self._job_config, stock_load = ctx.state.cfg, super().load
        source, request = self._source()
        return self._run.resume(lambda _: stock_load(ctx), request, source=source)

    def _attach_sinks(self, state: Any) -> None:
        _ = state.wandb_logger  # Bridge starts its run on first use.
        survive_service_exit(active_run())
        self._run.log_to(state.tensorboard_logger)

    def _train(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        options, given = self.checkpoint_config, by_name(original, args, kwargs)
        if given["checkpoint_manager"] is self and options.save:
            self._attach_sinks(given["global_state"])
            self._job_config = given["global_state"].cfg
            self._run.prepare_for(
                given["model"], with_adam=options.save_optim, asynchronous=options.async_save
            )
        return original(*args, **kwargs)

    def _train_step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._run.check_resume(lambda load: bridge_live_state.ask(by_name(original, args, kwargs), load))
        return original(*args, **kwargs)

    def _after_step(self, original: Any, *args: Any, **kwargs: Any) -> bool:
        given = by_name(original, args, kwargs)
        if given["checkpoint_manager"] is not self:
            return original(*args, **kwargs)
        self._job_config = given["state"].cfg
        self._run.note_training()
        exits, step = original(*args, **kwargs), given["state"].train_state.step
        if not exits and self._run.local_save_due(step):
            given.pop("callback_manager", None)  # Its callbacks expect a checkpoint in `save`.
            with self._run.step(step, local=True):
                inspect.unwrap(original).__globals__["save_checkpoint_and_time"](
                    **given, non_persistent_ckpt=True
                )
        return exits

    def _should_load(self, original: Any, config: Any, *more: Any) -> bool:
        """Before the first shared save, only the nodes may have a checkpoint."""
        options, self._job_config = self.checkpoint_config, config
        is_plain = config.peft is None and options.load and not options.exit_on_missing_checkpoint
        return original(config, *more) or bool(is_plain and self._run.has_local_tier)

    def _find_base(self, original: Any, load_dir: Any, *args: Any, **kwargs: Any) -> Any:
        if not (local := self._run.loading and self._run.loading.local_directory):
            return original(load_dir, *args, **kwargs)
        loaded = original(local, *args, **kwargs)
        # The data loader's state is in the shared directory.
        checkpointing._record_dataloader_state_dir(kwargs.get("checkpointing_context"), load_dir)
        return loaded

    def _run_options(self, directory: str | None, non_persistent: str | None = None) -> RunOptions:
        options, job = self.checkpoint_config, self._job_config
        return RunOptions(
            directory,
            MegatronNaming(),
            has_non_persistent=options.non_persistent_ckpt_type == "global",
            non_persistent_directory=options.non_persistent_global_ckpt_dir or non_persistent,
            retain_interval=options.save_retain_interval,
            format=options.ckpt_format,
            trains=not (job and job.validation.skip_train),
            last_step=job and job.train.train_iters,
        )

    def _schedule(self, step: Step, state: Any, request: Any) -> None:
        """In NVRx's queue, the first poll of our request would wait for the whole write."""
        if state._async_calls_queue is not (queue := self._run.queue):
            queue.take_over(state._async_calls_queue)
            state._async_calls_queue = queue
        step.finish_with(request)
        queue.schedule_async_request(request)

    def _source(self) -> tuple[RunOptions, ResumeRequest]:
        """The run that Bridge is about to load from, and what it asks of it."""
        options, timeout = self.checkpoint_config, self._run.config.timeout
        directory, is_one, non_persistent = Ranks().on_first(
            lambda: within(timeout, str(options.load), self._find_source),
            doing=f"resuming from {options.load}",
            raises=LoadError,
        )
        resumes = directory == options.load and not options.finetune
        if is_one:
            parent, name = os.path.split(absolute(directory))
            return RunOptions(parent, MegatronNaming()), ResumeRequest(name, NAMED, resumes)
        source = self._run_options(directory, non_persistent)
        return source, source.request(options.ckpt_step, self._run.config, resumes=resumes)

    def _find_source(self) -> tuple[Any, bool, str | None]:
        """The directory, whether it is one checkpoint, and where the newest non-persistent one is."""
        options, exists = self.checkpoint_config, checkpointing.checkpoint_exists
        has_non_persistent = checkpointing._has_global_non_persistent_checkpoint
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
        return self._run.trackers.newest(RunOptions(directory, MegatronNaming())) or ""

    def _persistent_position(self, original: Any, load_dir: Any, ckpt_step_override: Any) -> tuple[int, bool]:
        position = self._run.loading.position(load_dir) if self._run.loading and load_dir else None
        return position or original(load_dir, ckpt_step_override)

    def _non_persistent_step(self, original: Any, directory: str, kind: Any = None, *more: Any) -> int:
        if not self._run.loading or kind != "global":
            return original(directory, kind, *more)
        return (self._run.loading.position(directory) or (-1, False))[0]


def _let_our_warnings_through() -> None:
    """By default Bridge drops the warnings of every logger, but ours say which promise is off."""
    logger.filters = [each for each in logger.filters if getattr(each, "__name__", "") != "warning_filter"]
