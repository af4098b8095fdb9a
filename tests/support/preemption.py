"""Signals a rank as Slurm does: from outside, and with every process that the rank has started."""

import contextlib
import os
import subprocess
import sys
import time

import psutil

_SEND = """
import contextlib, os, signal, sys
for pid in sys.argv[1:]:
    with contextlib.suppress(ProcessLookupError):
        os.kill(int(pid), signal.SIGTERM)
"""


def sigterm_to_every_process() -> list[str]:
    """Returns the names of the rank's descendants, once W&B's service among them has ended."""
    names = {}
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            names[process] = process.name()
    pids = [os.getpid(), *(process.pid for process in names)]
    subprocess.run([sys.executable, "-S", "-c", _SEND, *map(str, pids)], check=True)
    for process, name in names.items():
        with contextlib.suppress(psutil.NoSuchProcess):
            while name == "wandb-core" and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.02)
    return list(names.values())
