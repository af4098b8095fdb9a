"""What one rank has found when it compared its state with the checkpoint."""

import enum
import pickle
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..format.tensors import Box
from .values import is_same, shown


class Problem(enum.Enum):
    """Each value heads a part of the alert."""

    DIFFERS = "Different values"
    MISSING = "Missing from the trainer's state"
    OTHER_TYPE = "Another shape or dtype"


@dataclass
class Findings:
    """Tensors go by their names in the checkpoint. A *value* is a number or a text, such as a step count."""

    saved: dict[str, int] = field(default_factory=dict)  # The number of elements of each stored tensor.
    held: dict[str, set[Box]] = field(default_factory=dict)  # The parts of those that this rank has.
    values: set[str] = field(default_factory=set)  # The names of those that were compared.
    problems: dict[str, tuple[Problem, str]] = field(default_factory=dict)  # The text gives details.
    unsaved: set[str] = field(default_factory=set)  # The trainer has these tensors, and the checkpoint not.
    skipped: set[str] = field(default_factory=set)  # These tensors can't be compared.
    bytes_read: int = 0  # Only tensors' values count.

    def note(self, name: str, problem: Problem, detail: str = "") -> None:
        self.problems.setdefault(name, (problem, detail))

    def compare_values(self, live: Mapping[str, object], saved: Mapping[str, object]) -> None:
        """Frameworks add and drop options between releases, so only the names on both sides count."""
        for name in live.keys() & saved.keys():
            self.values.add(name)
            if not is_same(live[name], saved[name]):
                self.note(name, Problem.DIFFERS, f"is {shown(live[name])}, was {shown(saved[name])}")

    def packed(self) -> bytes:
        """The first rank receives every rank's, through its GPU under NCCL, and names compress well."""
        return zlib.compress(pickle.dumps(self), 1)

    @staticmethod
    def unpack(content: bytes) -> "Findings":
        return pickle.loads(zlib.decompress(content))
