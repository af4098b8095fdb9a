"""Runs the check on all ranks, and reports it. Whatever goes wrong in it ends as one warning."""

import contextlib
import dataclasses
import random
import time
from collections.abc import Iterator

import numpy as np
import torch

from ..distributed.ranks import attempt, some, whose_failure
from ..engine.device import Device
from ..errors import describe
from ..timing.record import Alert, ResumeCheckRecord
from ..timing.reporter import reporter
from ..util.notices import warn, warn_once
from .findings import Findings
from .parts import AskForState, LiveState, Load
from .summary import Summary, summarize

ALERT = "The resumed state differs from the checkpoint"


def say_no_resume_check(reason: str) -> None:
    warn_once(f"check_resume=on does nothing here: {reason}", key="check_resume")


def check(load: Load, ask: AskForState) -> None:
    """Collective."""
    ranks, started = load.ranks, time.monotonic()
    try:
        own, error = attempt(lambda: _compare(load, ask))
        gathered = ranks.gather_to_first(own[1] if own else whose_failure(error or Exception())[1])
        outcome = ranks.from_first(_conclude(load, own and own[0], gathered) if ranks.is_first else "")
        if isinstance(outcome, Summary):
            _report(load, outcome, time.monotonic() - started)
        elif ranks.is_first:
            warn(_gave_up(load, outcome))
    except Exception as failure:  # A collective has broken, which training will find out by itself.
        warn_once(_gave_up(load, describe(failure)), key="check_resume failed")


def _compare(load: Load, ask: AskForState) -> tuple[LiveState, bytes]:
    findings = Findings()
    with random_streams_kept(load.resources.device), torch.no_grad():
        state = ask(load)
        load = dataclasses.replace(load, continues=_continues(load, state))
        load.resources.device.synchronize()
        for part in state.parts:
            part.compare(load, findings)
    return state, findings.packed()


def _conclude(load: Load, state: LiveState | None, gathered: list[bytes | str]) -> Summary | str:
    """Return the summary, or why there is none."""
    if (failures := [item for item in gathered if isinstance(item, str)]) or not state:
        return some(failures)
    by_rank = (Findings.unpack(item) for item in gathered if isinstance(item, bytes))
    summary, error = attempt(lambda: summarize(by_rank, state, continues=_continues(load, state)))
    return summary or describe(error or Exception())


def _continues(load: Load, state: LiveState) -> bool:
    return load.continues and not state.takes_only_weights


def _report(load: Load, summary: Summary, seconds: float) -> None:
    record = ResumeCheckRecord(
        step=load.step,
        path=load.path,
        resume_mismatches=summary.mismatches,
        tensors=summary.tensors,
        values=summary.values,
        check_s=seconds,
        bytes_read=summary.bytes_read,
        notes=summary.notes,
    )
    config, is_first = load.resources.config, load.ranks.is_first
    reporter.report(record, config, load.log_directory, is_first=is_first)
    if summary.mismatches:
        text = (
            f"After the load of step {load.step}, {record.verdict}. {summary.differences} Training goes on."
        )
        reporter.report(Alert(ALERT, text), config, load.log_directory, is_first=is_first)


def _gave_up(load: Load, cause: str) -> str:
    return f"the resume from step {load.step} could not be checked, and training goes on: {cause}"


@contextlib.contextmanager
def random_streams_kept(device: Device) -> Iterator[None]:
    """A trainer's `state_dict` may draw numbers, as a data loader does when it starts its iterator."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with device.random_streams_kept():
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
