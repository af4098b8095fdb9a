"""Every private name of megatron.training that we read or set. Its patches are in hooks.py."""

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

from megatron.training import async_utils, checkpointing, global_vars

from ..format.trackers import STATE_TRACKER, TEXT_TRACKER
from ..mcore import compat
from ..patching.patch import substitute
from ..run.directory import RunOptions
from ..runs.namings import MegatronNaming

# Releases with a second tracker also keep their checkpoint options in the run's config.
HAS_STATE_TRACKER = hasattr(checkpointing, "_resolve_load_iteration")
NAMING = MegatronNaming((STATE_TRACKER, TEXT_TRACKER) if HAS_STATE_TRACKER else (TEXT_TRACKER,))


def option(name: str, early_arguments: Any = None) -> Any:
    """A checkpoint option. Before Megatron has set its globals, it comes from `early_arguments`."""
    run_config = getattr(global_vars, "_GLOBAL_RUN_CONFIG", None)
    if run_config is not None and HAS_STATE_TRACKER and hasattr(run_config.checkpoint, name):
        return getattr(run_config.checkpoint, name)
    return getattr(global_vars._GLOBAL_ARGS or early_arguments, name, None)


def run_options(directory: Any, option: Callable[[str], Any]) -> RunOptions:
    return RunOptions(
        directory,
        NAMING,
        has_non_persistent=option("non_persistent_ckpt_type") == "global",
        non_persistent_directory=option("non_persistent_global_ckpt_dir"),
        retain_interval=option("save_retain_interval"),
        format=option("ckpt_format") or "torch_dist",
        why_no_local_tier="--freeze-all-layers saves nothing" if option("freeze_all_layers") else None,
        trains=not option("skip_train"),
        last_step=_configured_last_step() or option("train_iters"),
    )


def _configured_last_step() -> int | None:
    """Megatron works it out from --train-samples during set-up, newer releases only in their config."""
    with contextlib.suppress(AttributeError, AssertionError):  # There is no such config, or not yet.
        return global_vars.get_run_config().train.train_iters
    return None


def checkpoint_modules() -> list[str]:
    """Those that open a run's files. Megatron imports some only when it first needs them."""
    names = [f"megatron.training.{name}" for name in ("utils.checkpoint_utils", "config.container")]
    return [
        checkpointing.__name__,
        *(importlib.import_module(name).__name__ for name in names if HAS_STATE_TRACKER),
    ]


def current_queue() -> Any:
    return async_utils._async_calls_queue


def set_queue(queue: Any) -> None:
    substitute(async_utils, "_async_calls_queue", queue)


def new_stock_queue() -> Any:
    """None where it needs NVRx, and that is missing."""
    if not hasattr(async_utils, "_get_async_calls_queue"):  # before 0.17
        return compat.stock_queue()
    before = current_queue()
    set_queue(None)
    try:
        return async_utils._get_async_calls_queue()
    except ImportError:
        return None
    finally:
        set_queue(before)
