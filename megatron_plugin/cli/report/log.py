"""Reads a JSON Lines log back into records."""

import codecs
import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import FastCkptError
from ...timing.record import Alert, Event, FailureRecord, LoadRecord, SaveRecord
from ...timing.sinks import LOG_FORMAT, LOG_NAME

_KINDS: dict[str, type[Event]] = {kind.event: kind for kind in (SaveRecord, FailureRecord, LoadRecord, Alert)}
_PLACES = (LOG_NAME, f"*/{LOG_NAME}")
_NOTES_SHOWN = 5


class Entry(NamedTuple):
    time: float
    attempt: str  # the same for all lines of one process
    event: Event


@dataclass
class Log:
    path: Path
    entries: list[Entry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on the lines that were left out


def read_log(given: Path) -> Log:
    log = Log(_locate(given))
    content = log.path.read_bytes()
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    lines = content.decode("utf-16" if utf16 else "utf-8", errors="replace").encode().splitlines()
    entries: dict[Entry, None] = {}
    for number, line in enumerate(lines, 1):
        # A crash can leave zeros where its last line should be.
        if text := line.decode().strip("\0\ufeff \t"):
            try:
                if (entry := _entry(text)) in entries:
                    raise ValueError("it repeats an earlier line")
                entries[entry] = None
            except ValueError as error:
                log.notes.append(f"Line {number} of the log was left out: {error}.")
    if not entries:
        raise FastCkptError(" ".join([f"{log.path} holds no checkpoint events.", *log.notes[:1]]))
    if len(log.notes) > _NOTES_SHOWN:
        log.notes[_NOTES_SHOWN:] = [f"{len(log.notes) - _NOTES_SHOWN} more lines were left out."]
    log.entries = sorted(entries, key=lambda entry: entry.time)
    return log


def _locate(given: Path) -> Path:
    if not given.is_dir():
        return given
    for place in _PLACES:
        found = sorted(given.glob(place))
        if len(found) > 1:
            raise FastCkptError(
                f"{given} holds several logs; name those you mean: {' '.join(map(str, found))}"
            )
        if found:
            return found[0]
    raise FastCkptError(f"there is no {LOG_NAME} in {given}; if log_file was set, give that file")


def _entry(text: str) -> Entry:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("it is torn, or not JSON") from None
    if not isinstance(line, dict):
        raise ValueError("it is not a JSON object")
    if (version := _value(line, "format", int)) != LOG_FORMAT:
        raise ValueError(f"it is in format {version}, and this version reads format {LOG_FORMAT}")
    if not (kind := _KINDS.get(_value(line, "event", str))):
        raise ValueError(f"the event {line['event'][:40]!r} is unknown")
    event = kind(**{f.name: _value(line, f.name, f.type) for f in dataclasses.fields(kind)})
    return Entry(_value(line, "time", float), _value(line, "attempt", str), event)


def _value(line: dict[str, Any], name: str, kind: Any) -> Any:
    if name not in line:
        raise ValueError(f"it has no {name}")
    value = line[name]
    if kind in (int, float):
        # The bounds keep out NaN, and whatever would overflow a sum or a ratio. A step may be -1.
        in_range = type(value) in (int, float) and (value == 0 or 1e-30 < abs(value) < 1e30)
        if in_range and kind(value) == value and (value >= 0 or name == "step"):
            return kind(value)
    elif type(value) is kind:
        return value
    raise ValueError(f"its {name} is {repr(value)[:40]}")
