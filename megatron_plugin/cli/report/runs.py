"""A run's figures, from its log."""

import itertools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from ...errors import FastCkptError
from ...timing.record import FailureRecord, LoadRecord, LocalSaveRecord, SaveRecord
from .log import Entry, Log

T = TypeVar("T")
PHASES = ("wait_s", "plan_s", "stage_s", "write_s", "commit_s")
_MEDIANS = ("bytes", "blocked_s", "durable_s", *PHASES, "throughput_gb_s", "rank_skew")
_MAX_WAYS = 32  # each is a column, and is compared with the others


@dataclass(frozen=True)
class Run:
    name: str
    backend: str
    asynchronous: bool
    attempts: list[list[Entry]]  # the job, and each restart of it
    notes: list[str]

    def events(self, kind: type[T]) -> list[T]:
        return [
            entry.event for entries in self.attempts for entry in entries if isinstance(entry.event, kind)
        ]

    @cached_property
    def saves(self) -> list[SaveRecord]:
        return self.events(SaveRecord)

    @cached_property
    def local_saves(self) -> list[LocalSaveRecord]:
        return self.events(LocalSaveRecord)

    def median(self, field: str) -> float:
        written = [save for save in self.saves if not save.is_linked] or self.saves
        return statistics.median(getattr(save, field) for save in written)

    @cached_property
    def figures(self) -> dict[str, float]:
        """Without those that the log has nothing for."""
        loads = [load for load in self.events(LoadRecord) if load.tier != "local"]
        local_loads = [load for load in self.events(LoadRecord) if load.tier == "local"]
        figures: dict[str, float] = {
            "saves": len(self.saves),
            "failures": len(self.events(FailureRecord)),
            "restarts": len(self.attempts) - 1,
            "loads": len(loads),
        }
        if local_loads:
            figures["local_loads"] = len(local_loads)
            figures["median_local_load_s"] = statistics.median(load.load_s for load in local_loads)
            figures["total_steps_spared"] = sum(load.load_steps_spared for load in local_loads)
        if loads:
            figures["median_load_s"] = statistics.median(load.load_s for load in loads)
        if self.saves:
            blocked = [save.blocked_s for save in self.saves]
            figures |= {f"median_{field}": self.median(field) for field in _MEDIANS}
            figures |= {"first_blocked_s": blocked[0], "max_blocked_s": max(blocked)}
            figures |= {"total_blocked_s": sum(blocked), "overhead_pct": self._overhead_pct()}
        if self.local_saves:
            figures |= self._local_figures()
        if step_times := list(self._step_times()):
            figures["median_step_s"] = statistics.median(step_times)
        return figures

    def _local_figures(self) -> dict[str, float]:
        figures: dict[str, float] = {"local_saves": len(self.local_saves)}
        for field in ("local_bytes", "local_blocked_s", "local_replicated_s", "copies"):
            figures[f"median_{field}"] = statistics.median(getattr(save, field) for save in self.local_saves)
        figures["total_local_blocked_s"] = local_s = sum(save.local_blocked_s for save in self.local_saves)
        figures["both_tiers_blocked_s"] = local_s + sum(save.blocked_s for save in self.saves)
        if self.saves:  # only their records tell the wall time
            figures["both_tiers_overhead_pct"] = self._overhead_pct(with_local=True)
        return figures

    def _overhead_pct(self, *, with_local: bool = False) -> float:
        """An attempt's last share, which counts both tiers, gives its wall time up to that save.

        Time between attempts is not counted.
        """
        blocked_s = wall_s = 0.0
        for entries in self.attempts:
            if (saves := _saves(entries)) and (share := saves[-1][1].overhead_pct / 100):
                shared_s, local_s = sum(save.blocked_s for _, save in saves), _local_blocked_s(entries)[-1]
                blocked_s += shared_s + (local_s if with_local else 0.0)
                wall_s += (shared_s + local_s) / share
        return 100 * blocked_s / wall_s if wall_s else 0.0

    def _step_times(self) -> Iterator[float]:
        """Training time per step between the starts of two saves."""
        for entries in self.attempts:
            pairs = zip(
                itertools.pairwise(_saves(entries)),
                itertools.pairwise(_local_blocked_s(entries)),
                strict=True,
            )
            for ((ended, save), (next_ended, following)), (local_s, next_local_s) in pairs:
                seconds = (next_ended - following.durable_s) - (ended - save.durable_s) - save.blocked_s
                seconds -= next_local_s - local_s
                if following.step > save.step and seconds > 0:
                    yield seconds / (following.step - save.step)


def runs_of(log: Log, name: str) -> list[Run]:
    """One run, or several where a restart changed the way of saving, so that no median mixes two."""
    attempts: dict[str, list[Entry]] = {}
    for entry in log.entries:
        attempts.setdefault(entry.attempt, []).append(entry)
    ways = [
        [(save.backend, save.asynchronous) for _, save in _saves(entries)] for entries in attempts.values()
    ]
    way = statistics.mode(next(filter(None, ways), [("", False)]))
    grouped: dict[tuple[str, bool], list[list[Entry]]] = {}
    for entries, used in zip(attempts.values(), ways, strict=True):
        way = statistics.mode(used) if used else way
        grouped.setdefault(way, []).append(entries)
    if len(grouped) > _MAX_WAYS:
        raise FastCkptError(f"{log.path} exceeds the limit of {_MAX_WAYS} ways of saving")
    return [
        Run(f"{name} ({way_of_saving(*way)})" if len(grouped) > 1 else name, *way, group, log.notes)
        for way, group in grouped.items()
    ]


def way_of_saving(backend: str, asynchronous: bool) -> str:
    return f"{backend}, {'async' if asynchronous else 'sync'}" if backend else ""


def _saves(entries: list[Entry]) -> list[tuple[float, SaveRecord]]:
    return [(entry.time, entry.event) for entry in entries if isinstance(entry.event, SaveRecord)]


def _local_blocked_s(entries: list[Entry]) -> list[float]:
    """For each shared save, how long the local saves had blocked training by then."""
    totals, so_far_s = [], 0.0
    for _, _, event in entries:
        if isinstance(event, LocalSaveRecord):
            so_far_s += event.local_blocked_s
        elif isinstance(event, SaveRecord):
            totals.append(so_far_s)
    return totals
