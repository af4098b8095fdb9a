"""Parsers for values as people type them. Each raises ValueError saying what it expected."""

import difflib
import math
import os
import re
from collections.abc import Iterable

_LIMIT = 1 << 63  # what the kernel and torch can hold
_SIZE = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:([kmgt])i?)?b?")
_DURATION = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)")
_DURATIONS = re.compile(r"(?:(?:\d+(?:\.\d*)?|\.\d+)\s*[a-z]+\s*){2,5}")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")  # as Slurm writes times
_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?::-([^${}]+))?\}|[${(])", re.ASCII)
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
    """Seconds, from a number or a form such as `90s`, `10 min`, `1h30m` or `00:30:00`."""
    text = word(value)
    if clock := _CLOCK.fullmatch(text):
        terms = list(zip(clock.groups("0"), "dhms", strict=True))
    else:
        terms = _DURATION.findall(text) if _DURATION.fullmatch(text) or _DURATIONS.fullmatch(text) else []
    if re.fullmatch(r"\d+:\d+", text):
        raise ValueError("all of HH:MM:SS, as two parts could be hours and minutes or minutes and seconds")
    units = [_SECONDS_PER_UNIT.get(unit, math.nan) for _, unit in terms]
    seconds = sum(float(number) * unit for (number, _), unit in zip(terms, units, strict=True))
    if not seconds > 0 or units != sorted(set(units), reverse=True):
        raise ValueError("a positive duration such as 90, 90s, 10min, 1h30m or 00:30:00")
    return _bounded(seconds)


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
    """No shell has seen a path from a file, so `~` and variables are expanded here, but not in a `Path`."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip() or "\0" in str(value):
        raise ValueError("a path")
    text = _VARIABLE.sub(_expand, value) if isinstance(value, str) else os.fspath(value)
    try:
        os.fsencode(text)
    except UnicodeEncodeError as error:
        raise ValueError(f"a path that this locale's encoding, {error.encoding}, can spell") from None
    return os.path.expanduser(text)


def _expand(match: re.Match[str]) -> str:
    if match[0] == "$$":
        return "$"
    if not (name := match[1] or match[2]):
        raise ValueError("a path whose variables are written $NAME, ${NAME} or ${NAME:-default}")
    # An empty one would turn `$TMPDIR/ckpt` into a directory at the root.
    if (text := os.environ.get(name) or match[3]) is None:
        raise ValueError(f"a path, but the variable {name} is empty or not set. Write $$ for a dollar sign")
    return text


def _bounded(number: float) -> float:
    if number > _LIMIT:
        raise ValueError("a number within the limit of 2^63")
    return number
