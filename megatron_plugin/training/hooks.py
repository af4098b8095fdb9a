"""Every patch of megatron.training's modules. Until the plugin is asked for, each only passes through."""

import atexit
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ..config import FastCkptConfig
from ..errors import ConfigError, FastCkptError
from ..mcore import compat
from ..patching import switch_state
from ..patching.arguments import by_position
from ..patching.fit import NO_ADAPTER, check, leave_to_framework
from ..patching.patch import Hook, patch
from ..timing.wandb_service import survive_service_exit
from ..timing.wandb_sink import active_run
from ..util.notices import logger, warn_once
from . import flags

try:
    from megatron.training import arguments, async_utils, checkpointing, one_logger_utils, training

    from .job import Job
    from .loading import Loading
    from .needs import needs
    from .saving import Saving
except ImportError as error:
    raise FastCkptError(
        f"--fast-ckpt needs megatron.training, which does not import: {error}. It comes with megatron-core "
        "0.17 and later. In a training loop of your own, call megatron_plugin.save_and_time"
    ) from error

_NOT_ATTACHED = (
    "--fast-ckpt was asked for, but this process never used megatron.training's loop, save_checkpoint or "
    "load_checkpoint, so nothing was saved by the plugin. If other processes save, or a loop of your own "
    "does, set FAST_CKPT=1 there"
)


class _Active(NamedTuple):
    job: Job
    saving: Saving
    loading: Loading


class Hooks:
    def __init__(self) -> None:
        self._installed = False
        self._attached = False
        self._active: _Active | None = None
        self._is_unfit = False
        self._originals: dict[tuple[str, str], Any] = {}

    def install(self, config: FastCkptConfig | None) -> None:
        if not self._installed:
            self.check_fit(local_tier=False)
            self._patch()
            self._installed = True
            atexit.register(self._complain_at_exit)
        self._activate(config)

    def check_attached(self) -> None:
        if self._was_passed_by:
            atexit.unregister(self._complain_at_exit)
            raise FastCkptError(_NOT_ATTACHED)

    @property
    def _was_passed_by(self) -> bool:
        return bool(self._active) and not (self._attached or switch_state.by_variable or switch_state.used)

    def _activate(self, config: FastCkptConfig | None) -> None:
        if config and self._installed and not self._active and self._fits(config):
            job = Job(config)
            self._active = _Active(job, Saving(job), Loading(job))
            if config.check_resume and hasattr(training, "train_step"):
                self._route(training, "train_step", Loading.train_step)

    def _fits(self, config: FastCkptConfig) -> bool:
        """Asks again, as other code may have changed Megatron since. If not, every patch passes through."""
        try:
            self.check_fit(local_tier=bool(config.local_dir))
        except FastCkptError as error:
            if not switch_state.is_unasked():
                raise
            self._is_unfit = True
            leave_to_framework(error, NO_ADAPTER)
        return not self._is_unfit

    def check_fit(self, *, local_tier: bool) -> None:
        listed = [
            need._replace(found=self._originals.get((getattr(need.owner, "__name__", need.owner), need.name)))
            for need in needs(local_tier=local_tier)
        ]
        check("this megatron.training", listed)

    def _activate_by_switch(self, *, saves: bool) -> None:
        """A bad setting stops only a process that saves."""
        try:
            self._activate(flags.requested_config(sys.argv[1:]) or FastCkptConfig())
        except FastCkptError as error:
            if saves or (switch_state.asked and not isinstance(error, ConfigError)):
                raise
            warn_once(f"{error}. Loads are Megatron's own, and a save will fail")

    def _complain_at_exit(self) -> None:
        if self._was_passed_by:
            logger.error("fast-ckpt: %s", _NOT_ATTACHED)

    def _patch(self) -> None:
        self._wrap(arguments, "add_megatron_arguments", _add_flags)
        self._wrap(arguments, "parse_args", self._parse_args)
        if not switch_state.on:
            self._wrap(compat.dist_checkpointing, "save", self._stock_save)

        self._route(training, "train", Saving.train)
        self._route(training, "save_checkpoint_and_time", Saving.save_checkpoint_and_time)
        self._route(training, "checkpoint_and_decide_exit", Saving.after_step)
        self._route(checkpointing, "save_checkpoint", Saving.save_checkpoint)
        self._route(one_logger_utils, "on_save_checkpoint_end", Saving.report_to_one_logger)
        self._route(async_utils, "init_persistent_async_worker", Saving.start_queue)
        self._route(async_utils, "reset_persistent_async_worker", Saving.reset_queue)
        self._route(async_utils, "maybe_finalize_async_save", Saving.finalize)
        # Only where Megatron calls `finish()`.
        self._route(training, "get_wandb_writer", Saving.wandb_writer, everywhere=False)

        self._route(checkpointing, "load_checkpoint", Loading.load_checkpoint)
        self._route(checkpointing, "_load_base_checkpoint", Loading.find_base)
        self._route(checkpointing, "_load_global_dist_base_checkpoint", Loading.load_base)
        self._route(checkpointing, "read_metadata", Loading.read_text_tracker)
        self._route(checkpointing, "_get_non_persistent_iteration", Loading.non_persistent_step)
        if hasattr(checkpointing, "_resolve_load_iteration"):  # only where there are two trackers
            self._route(checkpointing, "_resolve_load_iteration", Loading.resolve_iteration)
        if hasattr(checkpointing, "read_frozen_resume_iteration"):
            self._route(checkpointing, "read_frozen_resume_iteration", Loading.read_frozen_progress)

    def _route(self, module: Any, name: str, method: Callable[..., Any], *, everywhere: bool = True) -> None:
        """Once the plugin is asked for, `method`, of `Saving` or `Loading`, takes a function's place."""

        def hook(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            if switch_state.on and not (self._active or self._is_unfit):  # as in a worker that never parses
                self._activate_by_switch(saves=name.startswith("save_"))
            if not self._active:
                return original(*args, **kwargs)
            self._attached = True
            survive_service_exit(active_run())
            owner = self._active.saving if method in vars(Saving).values() else self._active.loading
            args = by_position(original, 1, args, kwargs)  # `method` may call the first by another name
            return method(owner, original, *args, **kwargs)

        self._wrap(module, name, hook, everywhere=everywhere)

    def _wrap(self, module: Any, name: str, hook: Hook, *, everywhere: bool = True) -> None:
        self._originals[module.__name__, name] = patch(module, name, hook, everywhere=everywhere)

    def _parse_args(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._active and not switch_state.by_variable:  # a script may fill sys.argv after install()
            self._activate(flags.requested_config(sys.argv[1:]))
        parsed = original(*args, **kwargs)
        flags.remove_from(parsed)
        if not self._active and switch_state.by_variable:
            self._activate_by_switch(saves=bool(getattr(parsed, "save", None)))
        elif not self._active and switch_state.on:
            switch_state.on = False
            warn_once("off, as a script with Megatron-LM's arguments needs --fast-ckpt or FAST_CKPT=1")
        if self._active:
            self._active.job.arguments = parsed
            self._active.job.reach_buckets(saves=not getattr(parsed, "skip_train", False))
            if getattr(parsed, "async_save", False):
                # Megatron drops or refuses --async-save without it. Our queue takes the worker's place.
                parsed.use_persistent_ckpt_worker = True
        return parsed

    def _stock_save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Notices saves that pass us by. They complete first: an error must not cost a checkpoint."""
        result = original(*args, **kwargs)
        if (
            self._active
            and not self._active.job.run.saving
            and not any(map(_is_ours, (*args, *kwargs.values())))
        ):
            if result is None:
                self.check_attached()
            warn_once(
                "a direct call of dist_checkpointing.save used Megatron's own writer, and was not timed"
            )
        return result


def _is_ours(strategy: object) -> bool:
    return type(getattr(strategy, "base_strategy", strategy)).__module__.startswith("megatron_plugin.")


def _add_flags(original: Any, *args: Any, **kwargs: Any) -> Any:
    parser = original(*args, **kwargs)
    flags.add_to(parser)
    flags.repair_help(parser)
    return parser


hooks = Hooks()
