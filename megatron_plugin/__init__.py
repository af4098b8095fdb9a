"""Fast, verified, timed checkpoints for Megatron-LM, in the stock format."""

import importlib
import time
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .config import FastCkptConfig
    from .dcp.reader import FastReader
    from .dcp.writer import FastWriter
    from .errors import DamagedCheckpointError, FastCkptError
    from .mcore.load import FastLoadStrategy
    from .mcore.save import FastSaveStrategy
    from .mcore.timed import async_save_and_time, save_and_time
    from .switch import install
    from .timing.record import SaveRecord
    from .timing.reporter import add_sink
    from .trainers.own_loop import Run

# The nearest thing to the start of the job: `overhead_pct` counts wall time from here.
_IMPORTED_AT = time.monotonic()

# Resolved on first use, so that importing the package needs no framework.
_HOMES = {
    "FastCkptConfig": "config",
    "FastReader": "dcp.reader",
    "FastWriter": "dcp.writer",
    "DamagedCheckpointError": "errors",
    "FastCkptError": "errors",
    "FastLoadStrategy": "mcore.load",
    "FastSaveStrategy": "mcore.save",
    "async_save_and_time": "mcore.timed",
    "save_and_time": "mcore.timed",
    "SaveRecord": "timing.record",
    "add_sink": "timing.reporter",
    "install": "switch",
    "Run": "trainers.own_loop",
}

__all__ = [
    "DamagedCheckpointError",
    "FastCkptConfig",
    "FastCkptError",
    "FastLoadStrategy",
    "FastReader",
    "FastSaveStrategy",
    "FastWriter",
    "Run",
    "SaveRecord",
    "add_sink",
    "async_save_and_time",
    "install",
    "save_and_time",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
