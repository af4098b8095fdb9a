"""The search: one setting at a time from the default, then a fresh contest between the best and the default.

The search's own timings can't decide: the best of many noisy trials looks better than it is.
"""

import contextlib
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

_WRITERS = (2, 4, 8, 16, 32, 64)
_BLOCK_SIZES = tuple(mib << 20 for mib in (1, 2, 4, 8, 16, 32))
_FILES = (1, 2, 4, 8, 16)
_MAX_BYTES_IN_FLIGHT = 256 << 20  # what a sync save may add to a rank's memory
_SEARCH_SHARE, _PASSES = 0.6, 2
MIN_PAIRS, _MAX_PAIRS = 5, 20
_MIN_GAIN, _STANDARD_ERRORS = 1.05, 3


class Settings(NamedTuple):
    """None is automatic."""

    backend: str | None = None
    writers: int | None = None
    block_size: int | None = None
    files_per_rank: int | None = None


DEFAULT = Settings()


class OutOfTime(Exception):
    pass


class Trials(Protocol):
    nbytes: int  # that each rank saves in one trial

    def measure(self, settings: Settings) -> float:
        """Seconds for one save. Raises `OutOfTime` at the deadline."""

    def resolve(self, settings: Settings) -> Settings:
        """With what each automatic setting comes to."""

    def seconds_left(self) -> float: ...


@dataclass
class Outcome:
    challenger: Settings = DEFAULT
    timings: dict[Settings, list[float]] = field(default_factory=dict)
    pairs: list[tuple[float, float]] = field(default_factory=list)  # the default's and challenger's seconds
    searched_all: bool = False

    @property
    def gain(self) -> float:
        return statistics.median(default / other for default, other in self.pairs)

    @property
    def best(self) -> Settings:
        if len(self.pairs) < MIN_PAIRS:
            return DEFAULT
        gains = [math.log(default / other) for default, other in self.pairs]
        noise = _STANDARD_ERRORS * statistics.stdev(gains) / math.sqrt(len(gains))
        return self.challenger if statistics.mean(gains) > noise and self.gain >= _MIN_GAIN else DEFAULT


def search(trials: Trials, backends: list[str]) -> Outcome:
    outcome = Outcome()
    with contextlib.suppress(OutOfTime):
        _descend(trials, backends, outcome)
        if outcome.challenger != DEFAULT:
            _contest(trials, outcome)
    return outcome


def _descend(trials: Trials, backends: list[str], outcome: Outcome) -> None:
    reserved_s = trials.seconds_left() * (1 - _SEARCH_SHARE)
    axes: dict[str, Sequence[Any]] = {
        "writers": _WRITERS,
        "block_size": _BLOCK_SIZES,
        "backend": backends,
        "files_per_rank": _FILES,
    }

    def sample(settings: Settings) -> float:
        seconds = trials.measure(settings)
        outcome.timings.setdefault(settings, []).append(seconds)
        return seconds

    for _ in range(_PASSES):
        start = outcome.challenger
        for name, choices in axes.items():
            sample(outcome.challenger)
            for candidate in list(_neighbours(trials, outcome.challenger, name, choices)):
                if trials.seconds_left() < reserved_s:
                    return
                to_beat = statistics.median(outcome.timings[outcome.challenger]) / _MIN_GAIN
                if sample(candidate) < to_beat and sample(candidate) < to_beat:
                    outcome.challenger = candidate
        outcome.searched_all = True
        if outcome.challenger == start:
            return


def _neighbours(trials: Trials, settings: Settings, name: str, choices: Sequence[Any]) -> Iterator[Settings]:
    # Past the first queue that holds a whole trial, a deeper one can only win by noise, and costs memory.
    most = min(_MAX_BYTES_IN_FLIGHT, max(2 * trials.nbytes - 1, _in_flight(trials, settings)))
    for choice in choices:
        candidate = settings._replace(**{name: choice})
        if trials.resolve(automatic := settings._replace(**{name: None})) == trials.resolve(candidate):
            candidate = automatic  # which also suits another node
        if trials.resolve(candidate) != trials.resolve(settings) and _in_flight(trials, candidate) <= most:
            yield candidate


def _in_flight(trials: Trials, settings: Settings) -> int:
    _, writers, block_size, _ = trials.resolve(settings)
    assert writers and block_size
    return writers * block_size


def _contest(trials: Trials, outcome: Outcome) -> None:
    pair_s = 0.0
    while len(outcome.pairs) < _MAX_PAIRS and (left_s := trials.seconds_left()) > 1.5 * pair_s:
        order = (DEFAULT, outcome.challenger)[:: -1 if len(outcome.pairs) % 2 else 1]
        seconds = {settings: trials.measure(settings) for settings in order}
        outcome.pairs.append((seconds[DEFAULT], seconds[outcome.challenger]))
        pair_s = left_s - trials.seconds_left()
