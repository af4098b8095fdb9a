"""`until_preempted FILE COMMAND...`: in step 4, with step 3 unwritten, makes FILE.RANK.

It goes on once it has got SIGTERM, and FILE exists.
"""

import itertools
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any

from megatron.training import global_vars, training

from examples.megatron import on_cpu

ready, signalled, steps = Path(sys.argv[1]), threading.Event(), itertools.count(1)
train_step, pwrite = training.train_step, os.pwrite


def step_that_waits(*args: Any, **kwargs: Any) -> Any:
    if next(steps) == 4:
        ready.with_suffix(f".{os.environ['RANK']}").touch()
        while not (global_vars.get_signal_handler()._signal_received and ready.exists()):
            time.sleep(0.02)
        signalled.set()
    return train_step(*args, **kwargs)


def held_write(descriptor: int, *args: Any) -> int:
    path = os.readlink(f"/proc/self/fd/{descriptor}")
    if "checkpoints/iter_0000003" in path and path.endswith(".distcp"):
        signalled.wait()
    return pwrite(descriptor, *args)


training.train_step, os.pwrite = step_that_waits, held_write
on_cpu.run(sys.argv[2:])
