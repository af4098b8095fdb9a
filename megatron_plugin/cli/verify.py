"""`fast-ckpt verify`: reads every shard and compares it with its CRC."""

import argparse
import functools
from typing import Any

from ..integrity.formats.base import ValueFindings, ValuesRequest
from . import survey
from .terminal import say, show_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    survey.add_arguments(parser)
    parser.add_argument("--finite", action="store_true", help="also name each tensor with a NaN or an Inf")
    parser.epilog = "Exit status: 0 all whole, 1 damaged, unfinished or not finite, 2 could not check it all."


def run(arguments: argparse.Namespace) -> int:
    finite = arguments.finite
    result = survey.survey(arguments.paths, ValuesRequest(finite, may_bypass_cache=True))
    status = result.exit_status
    if any(verdict.values.nans for verdict in result.verdicts):
        status = 1
    elif not status and any(verdict.values.opaque for verdict in result.verdicts):
        status = 2
    if arguments.json:
        document = result.as_json(functools.partial(_details, finite=finite))
        if finite:
            document["finite"] = all(found["finite"] for found in document["checkpoints"])
        show_json(document)
        return status
    result.show_checkpoint_findings()
    for verdict in result.verdicts:
        for found in _non_finite(verdict.values):
            say(f"{verdict.label}: {found['key']} has {found['nan']} NaN and {found['inf']} Inf", "red")
        for key, reason in verdict.values.opaque.items():
            say(f"{verdict.label}: {key} was not searched for NaN and Inf: {reason}", "yellow")
    for verdict in result.verdicts:
        is_good = verdict.passes and not verdict.values.nans
        say(f"{verdict.label}: {_summary(verdict, finite)}", "green" if is_good else "red")
    result.show_run_findings()
    return status


def _summary(verdict: survey.Verdict, finite: bool) -> str:
    text, values = verdict.status, verdict.values
    if values.nans:
        text += f", with NaN or Inf in {len(values.nans)} tensor(s)"
    elif finite and _is_finite(verdict):
        text += " and finite"
    if count := verdict.checkup.unchecked:
        text += f", but the values of {count} item(s) have no CRC and were not checked"
    if values.unchecked_files:
        text += f". These files have no checksum: {', '.join(values.unchecked_files)}"
    return text


def _details(verdict: survey.Verdict, *, finite: bool) -> dict[str, Any]:
    details: dict[str, Any] = {"items_without_crc": verdict.checkup.unchecked}
    details["files_without_checksum"] = verdict.values.unchecked_files
    if finite:
        details["finite"], details["non_finite"] = _is_finite(verdict), _non_finite(verdict.values)
        details["not_searched"] = verdict.values.opaque
    return details


def _is_finite(verdict: survey.Verdict) -> bool | None:
    """None where that is not known."""
    if verdict.values.nans:
        return False
    return True if verdict.status == survey.WHOLE and not verdict.values.opaque else None


def _non_finite(values: ValueFindings) -> list[dict[str, Any]]:
    return [
        {"key": key, "nan": values.nans[key], "inf": values.infinities[key]} for key in sorted(values.nans)
    ]
