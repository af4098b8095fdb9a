"""What the figures mean: the bottleneck, the gain over stock, and how often to save."""

import collections
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from ...timing.record import format_bytes
from .runs import Run

_LAGGARD_SKEW = 1.5
# Copying and writing overlap in a sync save. Past this share of the write, storage waits for the copy.
_COPY_BOUND = 0.8
_SAME_SIZE = 0.1


class Interval(NamedTuple):
    seconds: float
    steps: int | None
    expected_loss_pct: float
    limited_by_storage: bool


def format_seconds(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 120 else f"{seconds:.{3 if seconds < 10 else 1}f} s"


def bottleneck(run: Run) -> str:
    if not run.saves:
        return "No shared save was committed." if run.local_saves else "No save was committed."
    blocked_s = run.median("blocked_s")
    if run.backend == "stock":
        return (
            f"The stock writer blocks training for {format_seconds(blocked_s)}, and does not tell its phases."
        )
    wait_s, plan_s, stage_s, write_s, commit_s = (
        run.median(field) for field in ("wait_s", "plan_s", "stage_s", "write_s", "commit_s")
    )
    causes = [
        (wait_s, "waiting for the previous save", "save less often, or run fast-ckpt tune"),
        (plan_s, "planning", "that grows with the number of shards, and with each change of structure"),
        (commit_s, "committing", "that is metadata on storage, and waiting for the slowest rank"),
    ]
    if run.asynchronous:
        causes.append((stage_s, "copying the state", "that is the floor, unless staging_limit is too low"))
    elif stage_s > _COPY_BOUND * write_s:
        causes.append((write_s, "copying the state to the writers", "faster storage would not help"))
    else:
        causes.append((write_s, "writing to storage", "save asynchronously, or run fast-ckpt tune"))
    rest_s = blocked_s - sum(seconds for seconds, _, _ in causes)
    causes.append((rest_s, "outside the writer", "the framework builds the state and waits at its barriers"))
    seconds, cause, hint = max(causes)
    if laggard := _laggard(run):
        hint = laggard
    share = f"{format_seconds(min(seconds, blocked_s))} of the {format_seconds(blocked_s)}"
    return f"The bottleneck is {cause}, with {share} that a save blocks training: {hint}."


def local_cost(run: Run) -> str | None:
    if not run.local_saves:
        return None
    local, both = (
        format_seconds(run.figures[key]) for key in ("total_local_blocked_s", "both_tiers_blocked_s")
    )
    return f"Local saves account for {local} of the {both} that saving blocked training."


def _laggard(run: Run) -> str | None:
    late = [save for save in run.saves if save.rank_skew >= _LAGGARD_SKEW]
    for (rank, host), count in collections.Counter((s.slowest_rank, s.slowest_host) for s in late).items():
        if count > max(1, len(run.saves) / 2):
            skew = statistics.median(save.rank_skew for save in late if save.slowest_rank == rank)
            often = f"{count} of {len(run.saves)} saves"
            return f"rank {rank} on {host} was last in {often}, at {skew:.1f}x the median rank's time"
    return None


def baseline(runs: Sequence[Run]) -> Run | None:
    """The first stock run, or else the first run."""
    timed = [run for run in runs if run.saves and run.median("blocked_s")]
    return min(timed, key=lambda run: run.backend != "stock", default=None)


def comparison(run: Run, base: Run | None) -> str | None:
    if not base or run is base or not run.saves or not run.median("blocked_s"):
        return None
    ratio = base.median("blocked_s") / run.median("blocked_s")
    change = f"{ratio:.1f}x shorter" if ratio >= 1 else f"{1 / ratio:.1f}x longer"
    ours, theirs = run.median("bytes"), base.median("bytes")
    sizes = f", but it writes {format_bytes(ours)} against {format_bytes(theirs)}"
    caveat = sizes if abs(ours - theirs) > _SAME_SIZE * max(ours, theirs) else ""
    return f"The median save's stall is {change} than in {base.name}{caveat}."


def interval(run: Run, mtbf_s: float) -> Interval | None:
    """Young/Daly: sqrt(2 * cost * MTBF) balances time blocked against work lost in failures."""
    if not run.saves or not (cost_s := run.median("blocked_s")):
        return None
    best_s, durable_s = math.sqrt(2 * cost_s * mtbf_s), run.median("durable_s")
    seconds, step_s = max(best_s, durable_s), run.figures.get("median_step_s")
    # Until an async save is durable, a failure still goes back to the one before.
    exposed_s = seconds / 2 + max(0.0, durable_s - cost_s)
    loss_pct = min(100.0, 100 * (cost_s / seconds + exposed_s / mtbf_s))
    return Interval(
        seconds, max(1, round(seconds / step_s)) if step_s else None, loss_pct, durable_s > best_s
    )


def recommendation(advised: Interval, mtbf_s: float) -> str:
    steps = f" (about {advised.steps} steps)" if advised.steps else ""
    limit = ", which is as often as storage keeps up with" if advised.limited_by_storage else ""
    return (
        f"With a failure every {format_seconds(mtbf_s)}, save every {format_seconds(advised.seconds)}{steps}"
        f"{limit}; saving and lost work then take about {advised.expected_loss_pct:.1f}% of the time."
    )
