"""The JSON of `fast-ckpt bench`, as the cells of a table."""

import json
from typing import Any

from examples.measure.markdown import seconds, with_first

MISSING = "did not run"


class StateResult:
    """The rows of one state. `names` are tunings of one contender, of which the fastest counts."""

    def __init__(self, name: str, found: dict[str, Any]) -> None:
        self.label = f"{found['bytes'] / 1e9:.1g} GB" if name == "custom" else f"`{name}`"
        self.nbytes: int = found["bytes"]
        self.ratios: dict[str, float] = found["ratios"]
        self._rows = {(row["group"], row["name"]): row for row in found["rows"] if "failed" not in row}
        self.problems = [
            f"{name}, {row['group']}: {row['name']}: {row.get('failed') or row['reason']}"
            for row in found["rows"] + found["absent"]
            if "later" not in row
        ]

    def later_s(self, group: str, name: str) -> float:
        return self._rows[group, name]["later"]["seconds"]

    def later(self, group: str, *names: str, key: str = "seconds") -> str:
        row = self._fastest(group, names)
        return seconds(row["later"][key]) if row else MISSING

    def first(self, group: str, *names: str) -> str:
        row = self._fastest(group, names)
        return seconds(row["first"]["seconds"]) if row else MISSING

    def with_first(self, group: str, *names: str) -> str:
        row = self._fastest(group, names)
        return with_first(row["later"]["seconds"], row["first"]["seconds"]) if row else MISSING

    def added_mib(self, group: str, *names: str) -> str:
        row = self._fastest(group, names)
        return f"{row['later']['added_memory'] / 2**20:,.0f}" if row else MISSING

    def ratio(self, key: str) -> str:
        return f"{self.ratios[key]:.2f}\N{MULTIPLICATION SIGN}" if key in self.ratios else MISSING

    def _fastest(self, group: str, names: tuple[str, ...]) -> dict[str, Any] | None:
        rows = [self._rows[group, name] for name in names if (group, name) in self._rows]
        return min(rows, key=lambda row: row["later"]["seconds"], default=None)


def parse(printed: str) -> list[StateResult]:
    # A peer's compiler or worker process may print before or after the report.
    report, _ = json.JSONDecoder().raw_decode(printed, printed.index('{\n  "ours"'))
    return [StateResult(name, found) for name, found in report["states"].items()]
