"""`fast-ckpt verify`: reads every shard and compares it with its CRC."""

import argparse
import contextlib
import functools
from typing import Any

from zlib_ng.zlib_ng import crc32

from ..config import FastCkptConfig
from ..errors import DamagedCheckpointError, LoadError, describe
from ..integrity.checkup import Checkup, Problem
from ..integrity.file_tensors import file_tensors
from ..integrity.readers import Readers
from ..integrity.scan import Findings, Progress, scan_file, scan_shards
from . import survey
from .terminal import say, show_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    survey.add_arguments(parser)
    parser.add_argument("--finite", action="store_true", help="also name each tensor with a NaN or an Inf")
    parser.epilog = "Exit status: 0 all whole, 1 damaged, unfinished or not finite, 2 could not check it all."


def run(arguments: argparse.Namespace) -> int:
    finite = arguments.finite
    result = survey.survey(arguments.paths, functools.partial(_read_values, finite=finite))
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
    if count := verdict.unchecked:
        text += f", but the values of {count} item(s) have no CRC and were not checked"
    return text


def _details(verdict: survey.Verdict, *, finite: bool) -> dict[str, Any]:
    details: dict[str, Any] = {"items_without_crc": verdict.unchecked}
    if finite:
        details["finite"], details["non_finite"] = _is_finite(verdict), _non_finite(verdict.values)
        details["not_searched"] = verdict.values.opaque
    return details


def _is_finite(verdict: survey.Verdict) -> bool | None:
    """None where that is not known."""
    return (
        False
        if verdict.values.nans
        else (verdict.status == survey.WHOLE and not verdict.values.opaque) or None
    )


def _non_finite(values: Findings) -> list[dict[str, Any]]:
    return [
        {"key": key, "nan": values.nans[key], "inf": values.infinities[key]} for key in sorted(values.nans)
    ]


def _read_values(checkup: Checkup, progress: Progress, *, finite: bool) -> Findings:
    found, result = checkup.found, Findings()
    if checkup.index:
        with Readers(FastCkptConfig(), found.data) as readers:
            result = scan_shards(readers, found.data, checkup.index, progress, finite=finite)
    broken = {problem.file for problem in checkup.problems}
    for name in found.torch_files if found.kind.is_checkable else ():
        if name not in broken:
            try:
                result.add(_read_file(checkup, name, progress, finite))
            except DamagedCheckpointError as error:
                result.problems.append(Problem(name, None, str(error)))
    return result


def _read_file(checkup: Checkup, name: str, progress: Progress, finite: bool) -> Findings:
    store, tensors, failure = checkup.found.data, {}, None
    with contextlib.closing(store.open(name)) as file:
        try:
            archive = file.archive(0, file.size)
            offset, nbytes, crc = archive.records["data.pkl"]
            tensors = file_tensors(file, archive)
            if archive.has_crcs and crc32(file.read(offset, nbytes)) != crc:
                tensors = {}  # their names can't be trusted
        except LoadError:
            raise
        except Exception as error:  # the members' own names will do, and the CRCs tell of damage
            failure = f"its tensors can't be listed ({describe(error)[:200]})"
    with Readers(FastCkptConfig(), store) as readers:
        findings = scan_file(readers, store, name, tensors, progress, finite=finite)
    for key in list(findings.nans):
        # Lightning's callbacks start their best scores at infinity.
        if key.startswith("callbacks.") and not tensors[key].shape and not findings.nans[key]:
            del findings.nans[key], findings.infinities[key]
    if finite and failure:
        findings.opaque[name] = failure
    if checkup.found.names:  # one of several files, whose keys repeat
        for counts in (findings.nans, findings.infinities):
            for key in list(counts):
                counts[f"{name}:{key}"] = counts.pop(key)
    return findings
