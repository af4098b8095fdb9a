"""The example's `pretrain()`, in which the data of step $STUCK_STEP's save is never written."""

import os
import runpy
import threading
from typing import Any

from examples.megatron import run_on_cpu

stuck, pwrite = f"iter_{int(os.environ['STUCK_STEP']):07d}", os.pwrite


def held_write(descriptor: int, *args: Any) -> int:
    path = os.readlink(f"/proc/self/fd/{descriptor}")
    if stuck in path and path.endswith(".distcp"):
        threading.Event().wait()
    return pwrite(descriptor, *args)


os.pwrite = held_write
runpy.run_path(str(run_on_cpu.pretrain_script()), run_name="__main__")
