"""What the doctor has found of one place in storage."""

import dataclasses
from typing import Any


@dataclasses.dataclass
class Check:
    works: bool | None  # None if it was not tried
    detail: str = ""
    lost: str = ""  # the guarantee that goes without it


@dataclasses.dataclass
class Findings:
    path: str
    filesystem: str | None = None
    backend: str | None = None  # what the setting comes to here
    free_bytes: int | None = None
    checks: dict[str, Check] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    failures: list[str] = dataclasses.field(default_factory=list)  # why a save would fail
    unchecked: str | None = None  # why nothing could be tried
    explained: set[str] = dataclasses.field(default_factory=set)  # keys of warnings that a check has shown

    def allow(self, name: str, detail: str = "") -> None:
        self.checks[name] = Check(True, detail)

    def lack(self, name: str, cause: str, lost: str) -> None:
        self.checks[name] = Check(False, cause, lost)

    def fail(self, name: str, cause: str) -> None:
        self.lack(name, cause, "No checkpoint can be saved")
        self.failures.append(f"{name}: {cause}")

    def skip(self, name: str, reason: str) -> None:
        self.checks[name] = Check(None, reason)

    def as_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        return {name: value for name, value in fields.items() if name not in ("failures", "explained")}
