"""A real save and resume of a small state, with the job's settings."""

import contextlib
import io
import warnings

import torch

from ...config import FastCkptConfig
from ...errors import FastCkptError, LoadError, describe
from ...timing.reporter import reporter
from ...trainers.own_loop import Run
from .findings import Findings

NAME = "save and load"
_ELEMENTS = 1 << 16


def examine(found: Findings, scratch: str, config: FastCkptConfig | None, timeout: float) -> None:
    if found.failures:
        return
    if not config:
        found.skip(NAME, "a setting is bad")
        return
    try:
        _save_and_load(scratch, timeout)
    # With backend=stock, DCP raises an error that is no `Exception`.
    except (FastCkptError, OSError, torch.distributed.checkpoint.CheckpointException) as error:
        found.fail(NAME, describe(error))
    else:
        found.allow(NAME)


def _save_and_load(scratch: str, timeout: float) -> None:
    saved, loaded = torch.arange(1, _ELEMENTS + 1), torch.zeros(_ELEMENTS, dtype=torch.int64)
    # The job's own log and local tier must not hear of this run.
    settings = {"log_file": "auto", "local_dir": "auto", "timeout": timeout}
    quiet = io.StringIO()
    with contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # DCP warns that there is no process group.
        try:
            with Run(scratch, last_step=None, **settings) as run, run.step(1) as step:
                step.save({"numbers": saved})
            with Run(scratch, last_step=None, **settings) as run:
                run.resume(lambda checkpoint: checkpoint.load({"numbers": loaded}))
        finally:
            reporter.flush()  # A late line of the log would make the directory again.
    if not torch.equal(saved, loaded):
        raise LoadError("a resume did not return what had just been saved")
