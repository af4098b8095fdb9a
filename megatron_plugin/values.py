"""Parsers for values as people type them. Each raises ValueError saying what it expected."""

import difflib
import math
import os
import re
from collections.abc import Iterable

_LIMIT = 1 << 63  # what the kernel and torch can hold
_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])i?)?b?")
_DURATION = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)")
_SECONDS_PER_UNIT = {
    name: seconds
    for seconds, names in {
        0.001: ("ms",),
        1: ("", "s", "sec", "secs", "second", "seconds"),
        60: ("m", "min", "mins", "minute", "minutes"),
        3600: ("h", "hr", "hrs", "hour", "hours"),
        86400: ("d", "day", "days"),
    }.items()
    for name in names
}


def word(value: object) -> str:
    return str(value).strip().lower()


def nearest(name: str, names: Iterable[str]) -> str:
    return difflib.get_close_matches(name, list(names), n=1, cutoff=0)[0]


def size(value: object) -> int:
    """Bytes. Every unit is binary: `8m`, `8 MB` and `8MiB` are the same."""
    match = _SIZE.fullmatch(word(value))
    if not match or (not match[2] and float(match[1]) % 1):
        raise ValueError("a size such as 8MiB, 8 MB, 8m or a number of bytes")
    return int(_bounded(float(match[1]) * 1024 ** " kmgt".index(match[2] or " ")))


def duration(value: object) -> float:
    """Seconds, from a number or a form such as `90s`, `10 min` or `8h`."""
    match = _DURATION.fullmatch(word(value))
    if not match or match[2] not in _SECONDS_PER_UNIT or not 0 < float(match[1]) < math.inf:
        raise ValueError("a positive duration such as 90, 90s, 10min or 8h")
    return _bounded(float(match[1]) * _SECONDS_PER_UNIT[match[2]])


def count(value: object) -> int:
    match = re.fullmatch(r"\+?(\d+)(\.0*)?", word(value))
    if not match or _bounded(float(match[1])) < 1:
        raise ValueError("a whole number of at least 1")
    return int(match[1])


def fraction(value: object) -> float:
    text = word(value)
    try:
        number = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        number = math.nan
    if not 0 < number <= 1:
        raise ValueError("a share above 0 and at most 1, such as 0.5 or 50%")
    return number


def switch(value: object) -> bool:
    if word(value) in ("1", "true", "yes", "on"):
        return True
    if word(value) in ("0", "false", "no", "off"):
        return False
    raise ValueError("on or off (also true/false, yes/no, 1/0)")


def path(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip() or "\0" in str(value):
        raise ValueError("a path")
    return os.path.expanduser(os.fspath(value))


def _bounded(number: float) -> float:
    if number > _LIMIT:
        raise ValueError("a number within the limit of 2^63")
    return number
