"""What is logged. A record is complete before any sink sees it, and sinks only format it."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

PREFIX = "ckpt/"
STEP_KEY = f"{PREFIX}step"


def _metric() -> Any:
    return dataclasses.field(metadata={"metric": True})


@dataclass(frozen=True, kw_only=True)
class Record:
    event: ClassVar[str]

    step: int = _metric()
    path: str

    @classmethod
    def metric_keys(cls) -> dict[str, str]:
        """Field names and their keys in W&B and TensorBoard."""
        return {field.name: PREFIX + field.name for field in dataclasses.fields(cls) if field.metadata}

    def metrics(self) -> dict[str, float]:
        return {key: getattr(self, name) for name, key in self.metric_keys().items()}


@dataclass(frozen=True, kw_only=True)
class SaveRecord(Record):
    """One committed save. It is the same on every rank, and times are the slowest rank's."""

    event: ClassVar[str] = "save"

    blocked_s: float = _metric()
    durable_s: float = _metric()
    wait_s: float = _metric()
    plan_s: float = _metric()
    stage_s: float = _metric()
    write_s: float = _metric()
    commit_s: float = _metric()
    bytes: int = _metric()
    throughput_gb_s: float = _metric()
    slowest_rank: int = _metric()
    rank_skew: float = _metric()
    overhead_pct: float = _metric()
    slowest_host: str
    ranks: int
    backend: str  # direct, buffered or stock
    asynchronous: bool

    def __str__(self) -> str:
        slowest = f", slowest rank {self.slowest_rank} ({self.rank_skew:.2f}x)" if self.ranks > 1 else ""
        return (
            f"saved step {self.step}: {format_bytes(self.bytes)}, blocked {self.blocked_s:.3f} s, "
            f"durable after {self.durable_s:.3f} s, {self.throughput_gb_s:.2f} GB/s, {self.backend}{slowest}"
        )


@dataclass(frozen=True, kw_only=True)
class FailureRecord(Record):
    event: ClassVar[str] = "failure"

    failed: int = dataclasses.field(default=1, metadata={"metric": True})
    error: str

    def __str__(self) -> str:
        return f"the save of step {self.step} FAILED: {self.error}"


@dataclass(frozen=True, kw_only=True)
class LoadRecord(Record):
    event: ClassVar[str] = "load"

    load_s: float = _metric()
    load_bytes: int = _metric()
    load_throughput_gb_s: float = _metric()

    def __str__(self) -> str:
        return (
            f"loaded step {self.step}: {format_bytes(self.load_bytes)} in {self.load_s:.3f} s, "
            f"{self.load_throughput_gb_s:.2f} GB/s"
        )


@dataclass(frozen=True)
class Alert:
    event: ClassVar[str] = "alert"

    title: str
    text: str

    def __str__(self) -> str:
        return f"{self.title}: {self.text}"


Event = Record | Alert


def format_bytes(nbytes: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:.2f} {unit}"
    return f"{nbytes:.0f} B"
