"""The report's table and sentences, which the terminal and the page both show."""

from collections.abc import Callable, Sequence

from ...timing.record import Alert, FailureRecord, format_bytes
from . import advice
from .advice import format_seconds
from .runs import Run, way_of_saving

_EVENTS_SHOWN = 10
_ROWS: list[tuple[str, str, Callable[[float], str]]] = [
    ("Saves", "saves", str),
    ("Failed saves", "failures", str),
    ("Restarts", "restarts", str),
    ("Size, median", "median_bytes", format_bytes),
    ("Blocked, median", "median_blocked_s", format_seconds),
    ("Blocked, first save", "first_blocked_s", format_seconds),
    ("Blocked, longest", "max_blocked_s", format_seconds),
    ("Blocked, in all", "total_blocked_s", format_seconds),
    ("Blocked share of wall time", "overhead_pct", "{:.2f}%".format),
    ("Durable after, median", "median_durable_s", format_seconds),
    ("Throughput, median", "median_throughput_gb_s", "{:.2f} GB/s".format),
    ("Slowest rank over median", "median_rank_skew", "{:.2f}x".format),
    ("Load, median", "median_load_s", format_seconds),
    ("Local saves", "local_saves", str),
    ("Local size, median", "median_local_bytes", format_bytes),
    ("Local copies, median", "median_copies", "{:g}".format),
    ("Local blocked, median", "median_local_blocked_s", format_seconds),
    ("Local blocked, in all", "total_local_blocked_s", format_seconds),
    ("Local replicated after, median", "median_local_replicated_s", format_seconds),
    ("Local loads", "local_loads", str),
    ("Local load, median", "median_local_load_s", format_seconds),
    ("Steps spared by local loads", "total_steps_spared", str),
    ("Both tiers blocked, in all", "both_tiers_blocked_s", format_seconds),
    ("Both tiers' share of wall time", "both_tiers_overhead_pct", "{:.2f}%".format),
]


def table(runs: Sequence[Run]) -> list[list[str]]:
    """A row per figure and a column per run. The first row is the header."""
    rows = [["", *(run.name for run in runs)]]
    rows.append(["Writer", *(way_of_saving(run.backend, run.asynchronous) for run in runs)])
    for title, key, show in _ROWS:
        cells = [show(run.figures[key]) if key in run.figures else "" for run in runs]
        if any(cells):
            rows.append([title, *cells])
    return rows


def findings(run: Run, runs: Sequence[Run], mtbf_s: float | None) -> list[str]:
    sentences = [
        advice.comparison(run, advice.baseline(runs)),
        advice.bottleneck(run),
        advice.local_cost(run),
    ]
    if mtbf_s and (advised := advice.interval(run, mtbf_s)):
        sentences.append(advice.recommendation(advised, mtbf_s))
    return [sentence for sentence in sentences if sentence]


def warnings(run: Run) -> list[str]:
    events = [*map(str, run.events(Alert)), *map(str, run.events(FailureRecord))]
    hidden = len(events) - _EVENTS_SHOWN
    more = [f"{hidden} more alerts and failures are in the log."] if hidden > 0 else []
    return [*events[-_EVENTS_SHOWN:], *more, *run.notes]
