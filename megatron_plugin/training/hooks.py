"""Every patch of megatron.training's modules. Until the plugin is asked for, each only passes through."""

import atexit
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ..config import FastCkptConfig
from ..errors import FastCkptError
from ..notices import logger, warn_once
from ..strategies import compat
from . import flags

try:
    from megatron.training import arguments, async_utils, checkpointing, one_logger_utils, training

    from .job import Job
    from .loading import Loading
    from .saving import Saving
except ImportError as error:
    raise FastCkptError(
        f"--fast-ckpt needs megatron.training, which does not import: {error}. It comes with megatron-core "
        "0.17 and later. In a training loop of your own, call megatron_plugin.save_and_time"
    ) from error

_NOT_ATTACHED = (
    "--fast-ckpt was asked for, but the script never used megatron.training's arguments, loop or "
    "save_checkpoint, so nothing was saved by the plugin. In a loop of your own, call save_and_time"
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

    def install(self, config: FastCkptConfig | None) -> None:
        if not self._installed:
            self._installed = True
            self._patch()
            atexit.register(self._complain_at_exit)
        self._activate(config)

    def check_attached(self) -> None:
        if self._active and not self._attached:
            atexit.unregister(self._complain_at_exit)
            raise FastCkptError(_NOT_ATTACHED)

    def _activate(self, config: FastCkptConfig | None) -> None:
        if config and not self._active:
            job = Job(config)
            self._active = _Active(job, Saving(job), Loading(job))

    def _complain_at_exit(self) -> None:
        if self._active and not self._attached:
            logger.error("fast-ckpt: %s", _NOT_ATTACHED)

    def _patch(self) -> None:
        _wrap(arguments, "add_megatron_arguments", _add_flags)
        _wrap(arguments, "parse_args", self._parse_args)
        _wrap(compat.dist_checkpointing, "save", self._stock_save)

        self._route(training, "train", Saving.train)
        self._route(training, "save_checkpoint_and_time", Saving.save_checkpoint_and_time)
        self._route(checkpointing, "save_checkpoint", Saving.save_checkpoint)
        self._route(one_logger_utils, "on_save_checkpoint_end", Saving.report_to_one_logger)
        self._route(async_utils, "init_persistent_async_worker", Saving.start_queue)
        self._route(async_utils, "reset_persistent_async_worker", Saving.reset_queue)
        self._route(async_utils, "maybe_finalize_async_save", Saving.finalize)
        # Only where Megatron calls `finish()`.
        self._route(training, "get_wandb_writer", Saving.wandb_writer, everywhere=False)

        self._route(checkpointing, "load_checkpoint", Loading.load_checkpoint)
        self._route(checkpointing, "_load_global_dist_base_checkpoint", Loading.load_base)
        self._route(checkpointing, "read_metadata", Loading.read_text_tracker)
        if hasattr(checkpointing, "_resolve_load_iteration"):  # only where there are two trackers
            self._route(checkpointing, "_resolve_load_iteration", Loading.resolve_iteration)
        if hasattr(checkpointing, "read_frozen_resume_iteration"):
            self._route(checkpointing, "read_frozen_resume_iteration", Loading.read_frozen_progress)

    def _route(self, module: Any, name: str, method: Callable[..., Any], *, everywhere: bool = True) -> None:
        """Once the plugin is asked for, `method`, of `Saving` or `Loading`, takes a function's place."""

        def hook(original: Any, *args: Any, **kwargs: Any) -> Any:
            if not self._active:
                return original(*args, **kwargs)
            self._attached = True
            owner = self._active.saving if method in vars(Saving).values() else self._active.loading
            return method(owner, original, *args, **kwargs)

        _wrap(module, name, hook, everywhere=everywhere)

    def _parse_args(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._active:  # a script may fill sys.argv after install()
            self._activate(flags.requested_config(sys.argv[1:]))
        self._attached = True
        parsed = original(*args, **kwargs)
        flags.remove_from(parsed)
        if self._active:
            self._active.job.arguments = parsed
            if getattr(parsed, "async_save", False):
                # Megatron drops or refuses --async-save without it. Our queue takes the worker's place.
                parsed.use_persistent_ckpt_worker = True
        return parsed

    def _stock_save(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Notices saves that pass us by. They complete first: an error must not cost a checkpoint."""
        result = original(*args, **kwargs)
        if (
            self._active
            and not self._active.job.checkpointer.clock.current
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


def _add_flags(original: Any, parser: Any) -> Any:
    parser = original(parser)
    flags.add_to(parser)
    flags.repair_help(parser)
    return parser


def _wrap(module: Any, name: str, hook: Callable[..., Any], *, everywhere: bool = True) -> None:
    """Send calls to `hook(original, ...)`, also from modules that have imported the function already."""
    if not callable(original := getattr(module, name, None)):
        raise compat.unfit(f"{module.__name__} has no {name}")

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    for holder in list(sys.modules.values()) if everywhere else [module]:
        if getattr(holder, "__dict__", {}).get(name) is original:
            setattr(holder, name, wrapper)


hooks = Hooks()
