"""Lets training go on after W&B's service process has ended.

Slurm sends SIGTERM to every process of a job step. The service then closes its runs and exits, and the
trainer's next call to W&B would raise before the trainer has made its last save.
"""

import functools
from typing import Any

from ..patching.patch import patch
from ..util.notices import warn_once


def survive_service_exit(run: Any) -> None:
    """From now on, `run` drops what it can no longer send to its service. Its other errors stay errors."""
    interface = getattr(run, "_interface", None)
    if not hasattr(interface, "deliver_request_run_status") or "_publish" in vars(interface):
        return
    # Rows, config, summary and alerts all go through `_publish`. The other two wait for an answer.
    # Guarding `run.log` would not do, because `wandb.log` is already bound to the original.
    for owner, name in ((interface, "_publish"), (run, "_log_artifact"), (run, "_finish")):
        if hasattr(owner, name):
            patch(owner, name, functools.partial(_call_unless_service_ended, interface), stacks=True)


def _call_unless_service_ended(interface: Any, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return method(*args, **kwargs)
    except Exception as error:
        if _accepts_requests(interface):
            raise
        _release_frames(error)
    warn_once(
        "W&B's service has ended, so nothing more reaches W&B. Training goes on, and saves are still in "
        "the JSON Lines log"
    )
    return None


def _accepts_requests(interface: Any) -> bool:
    """W&B reports a lost service with several kinds of error, so this asks. It waits for no answer."""
    try:
        interface.deliver_request_run_status()
    except Exception as error:
        _release_frames(error)
        return False
    return True


def _release_frames(error: Exception) -> None:
    """W&B keeps its connection's error, and through the traceback it would keep the trainer's DataLoader.

    Megatron's loader workers ignore SIGTERM, so Python would then wait for them forever as it exits.
    """
    error.__traceback__ = error.__context__ = None
