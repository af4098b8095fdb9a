"""Keeps a DataLoader's workers alive through the signal on which NeMo saves.

Slurm and torchrun send that signal to the workers too. They die of it, and torch then raises in the
training process, before the save. Only the workers treat the signal differently: the trainer gets no handler.
"""

import functools
import multiprocessing
import os
import signal
import threading
from typing import Any

from torch.utils.data._utils import worker

from ...patching.patch import substitute
from ...util.notices import warn_once

_stock_loop: Any = getattr(worker, "_worker_loop", None)


def survive_preemption_signal(trainer: Any) -> None:
    """Applies to the workers that start from now on, if the trainer has NeMo's `PreemptionCallback`."""
    signals = {callback.sig for callback in trainer.callbacks if _is_preemption_callback(callback)}
    if signals and _stock_loop:
        # A `worker_init_fn` would not do: Lightning seeds only the workers of a loader that has none.
        # Nor would a hook, which is pickled by the original's name, and so is lost in a spawned worker.
        substitute(worker, "_worker_loop", functools.partial(_run_worker, signals))
    elif signals:
        warn_once("this version of torch has no _worker_loop, so loader workers die of a preemption's signal")


def _is_preemption_callback(callback: object) -> bool:
    """NeMo has two classes of this name, and NeMo 3 can import only one of them."""
    names = [kind.__name__ for kind in type(callback).__mro__ if kind.__module__.startswith("nemo.")]
    return "PreemptionCallback" in names and hasattr(callback, "sig")


def _run_worker(signals: set[int], *args: Any, **kwargs: Any) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    threading.Thread(target=_obey_only_the_trainer, args=(signals,), daemon=True).start()
    _stock_loop(*args, **kwargs)


def _obey_only_the_trainer(signals: set[int]) -> None:
    """The trainer ends its workers with SIGTERM too, and waits for them. A handler can't see the sender."""
    trainer = multiprocessing.parent_process()
    while True:
        received = signal.sigwaitinfo(signals)
        if trainer and (received.si_signo, received.si_pid) == (signal.SIGTERM, trainer.pid):
            os._exit(0)  # as torch's own handler does
