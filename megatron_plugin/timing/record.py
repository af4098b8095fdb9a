"""What is logged. A record is complete before any sink sees it, and sinks only format it."""

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar

PREFIX = "ckpt/"
STEP_KEY = f"{PREFIX}step"


def _metric(**default: Any) -> Any:
    return dataclasses.field(**default, metadata={"metric": True})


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
    """The timings of one committed save. It is the same on every rank, and times are the slowest rank's.

    The plugin makes these, and passes them to the functions given to `add_sink`. Its arguments are the
    fields below, which docs/settings.md#the-record explains.

    Example:
        record = save_and_time(sharded, "checkpoints/iter_100", step=100)
        print(f"Training stood still for {record.blocked_s:.1f} s")
    """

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
    tier: str = "shared"

    @property
    def is_linked(self) -> bool:
        """It wrote no data, and shares the files of another save of its step."""
        return not self.bytes and self.backend != "stock"

    def __str__(self) -> str:
        times = f"blocked {self.blocked_s:.3f} s, durable after {self.durable_s:.3f} s"
        if self.is_linked:
            return f"saved step {self.step}: linked, {times}"
        slowest = f", slowest rank {self.slowest_rank} ({self.rank_skew:.2f}x)" if self.ranks > 1 else ""
        return (
            f"saved step {self.step}: {format_bytes(self.bytes)}, {times}, "
            f"{self.throughput_gb_s:.2f} GB/s, {self.backend}{slowest}"
        )


@dataclass(frozen=True, kw_only=True)
class LocalSaveRecord(Record):
    """One committed save to the local tier. It has keys of its own, so that the others keep their meaning."""

    event: ClassVar[str] = "local_save"

    local_blocked_s: float = _metric()
    local_replicated_s: float = _metric()
    local_bytes: int = _metric()
    copies: int
    ranks: int
    asynchronous: bool
    tier: str = "local"

    @classmethod
    def of(cls, save: SaveRecord, copies: int) -> "LocalSaveRecord":
        figures = {
            "local_blocked_s": save.blocked_s,
            "local_replicated_s": save.durable_s,
            "local_bytes": save.bytes,
        }
        same = {name: getattr(save, name) for name in ("step", "path", "ranks", "asynchronous")}
        return cls(copies=copies, **figures, **same)  # type: ignore[arg-type]

    def __str__(self) -> str:
        return (
            f"saved step {self.step} locally: {format_bytes(self.local_bytes)}, "
            f"blocked {self.local_blocked_s:.3f} s, "
            f"on {self.copies + 1} node(s) after {self.local_replicated_s:.3f} s"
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
    load_steps_spared: int = _metric(default=0)
    tier: str = "shared"

    def __str__(self) -> str:
        return (
            f"loaded step {self.step}: {format_bytes(self.load_bytes)} in {self.load_s:.3f} s, "
            f"{self.load_throughput_gb_s:.2f} GB/s"
        ) + (
            f", from the local tier, which spared {self.load_steps_spared} steps"
            if self.tier == "local"
            else ""
        )


@dataclass(frozen=True, kw_only=True)
class ResumeCheckRecord(Record):
    """The comparison of a resumed job's state with its checkpoint. An alert names the mismatches."""

    event: ClassVar[str] = "resume_check"

    resume_mismatches: int = _metric()
    tensors: int
    values: int  # These are plain numbers and texts, such as the scheduler's step.
    check_s: float
    bytes_read: int  # Only tensors' values count.
    notes: str

    @property
    def verdict(self) -> str:
        compared = f"{self.tensors} tensors and {self.values} other values"
        if count := self.resume_mismatches:
            return f"{count} of {compared} {'are' if count > 1 else 'is'} not as saved"
        return f"all {compared} are as saved"

    def __str__(self) -> str:
        return f"checked step {self.step} in {self.check_s:.3f} s: {self.verdict}. {self.notes}".rstrip()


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
