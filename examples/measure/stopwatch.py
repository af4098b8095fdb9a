"""Runs a Megatron script with a stopwatch around its saves that owes nothing to the plugin.

    stopwatch.py OUTPUT SCRIPT ARGUMENTS

Each rank writes the seconds for which each save stopped its loop, finalization included, to OUTPUT.RANK.
"""

import json
import os
import runpy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron.training import training

seconds: list[float] = []


def timed(function: Callable[..., Any], *, starts_a_save: bool) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if starts_a_save:
            seconds.append(0.0)
        started = time.perf_counter()
        result = function(*args, **kwargs)
        if seconds:
            seconds[-1] += time.perf_counter() - started
        return result

    return call


if __name__ == "__main__":
    training.save_checkpoint_and_time = timed(training.save_checkpoint_and_time, starts_a_save=True)
    training.maybe_finalize_async_save = timed(training.maybe_finalize_async_save, starts_a_save=False)
    _, output, *sys.argv = sys.argv
    runpy.run_path(sys.argv[0], run_name="__main__")
    Path(f"{output}.{os.environ['RANK']}").write_text(json.dumps(seconds))
