"""The example's `pretrain()`, with SIGTERM to all of its processes in step $PREEMPTED_STEP."""

import gc
import itertools
import os
import runpy
from typing import Any

from megatron.training import training

from examples.megatron import run_on_cpu
from tests.support.preemption import sigterm_to_every_process

steps, train_step = itertools.count(1), training.train_step


def preempted_step(*args: Any, **kwargs: Any) -> Any:
    result = train_step(*args, **kwargs)
    if next(steps) == int(os.environ["PREEMPTED_STEP"]):
        print("Signalled:", *sigterm_to_every_process(), flush=True)
    return result


gc.disable()  # The job must exit even if no collection happens to free its DataLoader.
training.train_step = preempted_step
runpy.run_path(str(run_on_cpu.pretrain_script()), run_name="__main__")
