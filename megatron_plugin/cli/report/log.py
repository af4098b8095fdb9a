"""Reads a JSON Lines log back into records."""

import codecs
import dataclasses
import json
import os
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import FastCkptError
from ...stores import bucket_at
from ...timing.record import (
    Alert,
    Event,
    FailureRecord,
    LoadRecord,
    LocalSaveRecord,
    ResumeCheckRecord,
    SaveRecord,
)
from ...timing.sinks import LOG_FORMAT, LOG_NAME
from ...util.paths import Location, is_url, parent_and_name
from ..scratch import served_bucket

_KINDS: dict[str, type[Event]] = {
    kind.event: kind
    for kind in (SaveRecord, LocalSaveRecord, FailureRecord, LoadRecord, ResumeCheckRecord, Alert)
}
_OPTIONAL = ("tier", "load_steps_spared")  # older logs lack them
_PLACES = (LOG_NAME, f"*/{LOG_NAME}")
_NOTES_SHOWN = 5
_CHARACTERS_SHOWN = 10_000
MAX_LOG_BYTES = 256 << 20
MAX_LINES = 1_000_000
MAX_LINE_BYTES = 1 << 20


class Entry(NamedTuple):
    time: float
    attempt: str  # the same for all lines of one process
    event: Event


@dataclass
class Log:
    path: str
    entries: list[Entry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on the lines that were left out


def read_log(given: Location) -> Log:
    log = Log(_locate_in_bucket(given) if is_url(given) else str(_locate(Path(given))))
    entries: dict[str, Entry] = {}  # by text, as numbers can be made to hash alike
    left_out = 0
    for number, line in enumerate(_lines(log.path), 1):
        try:
            # A crash can leave zeros where its last line should be.
            if len(line := line.strip(b"\0")) > MAX_LINE_BYTES:
                raise ValueError(f"it exceeds the limit of {MAX_LINE_BYTES >> 20} MiB")
            if text := line.decode(errors="replace").strip("\0\ufeff \t"):
                entry = _entry(text)
                if entries.setdefault(repr(entry), entry) is not entry:
                    raise ValueError("it repeats an earlier line")
        except ValueError as error:
            if (left_out := left_out + 1) <= _NOTES_SHOWN:
                log.notes.append(f"Line {number} of the log was left out: {error}.")
    if not entries:
        raise FastCkptError(" ".join([f"{log.path} holds no checkpoint events.", *log.notes[:1]]))
    if left_out > _NOTES_SHOWN:
        log.notes.append(f"{left_out - _NOTES_SHOWN} more lines were left out.")
    log.entries = sorted(entries.values(), key=lambda entry: entry.time)
    return log


def _content(path: str) -> bytes:
    folder, name = parent_and_name(path)
    if store := bucket_at(folder):
        return store.read(name, MAX_LOG_BYTES + 1)
    # A pipe is read, but opening one that nobody writes to must not block.
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        os.set_blocking(file.fileno(), True)
        return file.read(MAX_LOG_BYTES + 1)


def _lines(path: str) -> list[bytes]:
    content = _content(path)
    if len(content) > MAX_LOG_BYTES:
        raise FastCkptError(f"{path} exceeds the limit of {MAX_LOG_BYTES >> 20} MiB; report on a part of it")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", errors="replace").encode()
    if max(content.count(b"\n"), content.count(b"\r")) > MAX_LINES:
        raise FastCkptError(f"{path} exceeds the limit of {MAX_LINES:,} lines; report on a part of it")
    return content.splitlines()


def _locate(given: Path) -> Path:
    if not given.is_dir():
        return given
    return Path(_only_log(given, (sorted(map(str, given.glob(place))) for place in _PLACES)))


def _locate_in_bucket(url: Location) -> str:
    store = served_bucket(url)
    entries = store.entries() or {}
    if not entries and store.exists(""):
        return store.path
    places = ([LOG_NAME], [f"{name}/{LOG_NAME}" for name in sorted(entries) if entries[name].is_directory])
    return _only_log(store.path, ([store.path_of(n) for n in names if store.exists(n)] for names in places))


def _only_log(given: Location, found_by_depth: Iterable[list[str]]) -> str:
    for found in found_by_depth:
        if len(found) > 1:
            raise FastCkptError(f"{given} holds several logs; name those you mean: {' '.join(found)}")
        if found:
            return found[0]
    raise FastCkptError(f"there is no {LOG_NAME} in {given}; if log_file was set, give that file")


def _entry(text: str) -> Entry:
    try:
        line = json.loads(text)
    except RecursionError:
        raise ValueError("it is nested beyond the limit of Python's JSON parser") from None
    except ValueError:
        raise ValueError("it is torn, or not JSON") from None
    if not isinstance(line, dict):
        raise ValueError("it is not a JSON object")
    if (version := _value(line, "format", int)) != LOG_FORMAT:
        raise ValueError(f"it is in format {version}, and this version reads format {LOG_FORMAT}")
    if not (kind := _KINDS.get(_value(line, "event", str))):
        raise ValueError(f"the event {line['event'][:40]!r} is unknown")
    fields = [f for f in dataclasses.fields(kind) if f.name in line or f.name not in _OPTIONAL]
    event = kind(**{f.name: _value(line, f.name, f.type) for f in fields})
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
        return f"{value[:_CHARACTERS_SHOWN]}..." if kind is str and len(value) > _CHARACTERS_SHOWN else value
    raise ValueError(f"its {name} is {reprlib.repr(value)[:40]}")
