"""Runs a Megatron script with a stopwatch around its steps and saves that owes nothing to the plugin.

    stopwatch.py [--profile] OUTPUT SCRIPT ARGUMENTS

Each rank writes the seconds for which each save stopped its loop, finalization included, to OUTPUT.RANK.
"""

import collections
import functools
import json
import os
import runpy
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

from megatron.training import training

SAMPLE_S = 0.001
OUR_WRITER = ("strategies/checkpointer.py", "strategies/running.py")
WAITING = ("megatron_plugin/threads.py", "stores/posix.py")  # their callers tell more


class Stopwatch:
    def __init__(self) -> None:
        self.blocked_s: list[float] = []
        self.steps_s = self.first_step_at = self.last_call_at = 0.0
        self.is_blocked = threading.Event()
        self.samples: dict[int, collections.Counter[str]] = collections.defaultdict(collections.Counter)

    def step(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            self.first_step_at = self.first_step_at or started
            result = function(*args, **kwargs)
            self.steps_s += time.perf_counter() - started
            return result

        return call

    def blocking(self, function: Callable[..., Any], *, starts_a_save: bool) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if starts_a_save:
                self.blocked_s.append(0.0)
            self.is_blocked.set()
            started = time.perf_counter()
            result = function(*args, **kwargs)
            self.last_call_at = time.perf_counter()
            self.is_blocked.clear()
            if self.blocked_s:
                self.blocked_s[-1] += self.last_call_at - started
            return result

        return call

    def sample(self) -> None:
        """Not cProfile, which mixes up threads and slows each call down."""
        while self.is_blocked.wait():
            started = time.perf_counter()
            time.sleep(SAMPLE_S)
            if self.is_blocked.is_set():
                place = describe(sys._current_frames()[threading.main_thread().ident])
                self.samples[len(self.blocked_s)][place] += time.perf_counter() - started

    def profile(self) -> dict[str, float]:
        """The mean of the saves between the first and the last."""
        later = [self.samples[number] for number in range(2, len(self.blocked_s))]
        return {place: total / len(later) for place, total in sum(later, collections.Counter()).items()}


def describe(leaf: FrameType) -> str:
    """The deepest line of `megatron.training` or of the plugin, and what it calls."""
    stack = [
        (frame.f_code.co_filename, frame.f_code.co_name, line) for frame, line in traceback.walk_stack(leaf)
    ]
    if any(file.endswith(OUR_WRITER) for file, _, _ in stack):
        return "our writer"
    owners = ("/megatron/training/", "/megatron_plugin/")
    lines = [n for n, (file, _, _) in enumerate(stack) if any(owner in file for owner in owners)]
    depth = next((n for n in lines if not stack[n][0].endswith(WAITING)), 0)
    file, name, line = stack[depth]
    owner = "plugin" if owners[1] in file else "Megatron"
    return f"{owner}: {Path(file).name}:{line} {name}" + (f" > {stack[depth - 1][1]}" if depth else "")


if __name__ == "__main__":
    watch = Stopwatch()
    if sys.argv[1] == "--profile":
        del sys.argv[1]
        threading.Thread(target=watch.sample, daemon=True).start()
    training.train_step = watch.step(training.train_step)
    training.save_checkpoint_and_time = watch.blocking(training.save_checkpoint_and_time, starts_a_save=True)
    training.maybe_finalize_async_save = watch.blocking(
        training.maybe_finalize_async_save, starts_a_save=False
    )
    _, output, *sys.argv = sys.argv
    runpy.run_path(sys.argv[0], run_name="__main__")
    figures = {
        "blocked_s": watch.blocked_s,
        "steps_s": watch.steps_s,
        "loop_s": watch.last_call_at - watch.first_step_at,
        "profile": watch.profile(),
    }
    Path(f"{output}.{os.environ['RANK']}").write_text(json.dumps(figures))
