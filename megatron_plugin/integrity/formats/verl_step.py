"""A step of verl's PPO trainers: a directory for each role, and the state of the data loader."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ...stores.base import Store
from .base import Candidate, CheckRequest, Checkup, DetectedCheckpoint, Problem
from .torch_file import TorchFiles

ACTOR, LOADER_STATE = "actor", "data.pt"
VERL_LOADER_STATE = re.compile(r"data(_[0-9]+)?\.pt")  # The supervised trainer has one for each rank.
ROLES = (ACTOR, "critic")
_STEP = re.compile("global_step_[0-9]+")


@dataclass(frozen=True)
class VerlStep(TorchFiles):
    """A role may have any format, which `find` tells."""

    find: Callable[[Store, str], DetectedCheckpoint] = field(kw_only=True)

    def detect(self, candidate: Candidate) -> DetectedCheckpoint | None:
        entries = candidate.entries or {}
        if not _STEP.fullmatch(candidate.name) or not entries.keys() & {ACTOR, LOADER_STATE}:
            return None
        return DetectedCheckpoint(self, candidate.data, entries, sorted(entries.keys() & {LOADER_STATE}))

    def check(self, checkup: Checkup, request: CheckRequest) -> None:
        super().check(checkup, request)
        found = checkup.found
        if not any(entry.is_directory for name, entry in found.names.items() if not name.startswith(".")):
            checkup.problems.append(Problem(ACTOR, None, "it is missing"))
        # A resume leaves the roles to the workers, which alone know what they load, and may alone see it.
        is_resume = not (request.brief or request.untrusted or request.contents)
        for name in () if is_resume else self.inner(found):
            role = Checkup(self.find(found.data, name))
            if role.found.kind.is_checkable:
                role.found.kind.check(role, request._replace(run=found.data, name=name))
            checkup.problems += [problem._replace(file=f"{name}/{problem.file}") for problem in role.problems]

    def inner(self, found: DetectedCheckpoint) -> Sequence[str]:
        return [name for name in ROLES if name in found.names]

    def is_evident(self, found: DetectedCheckpoint) -> bool:
        """The commands show each role by itself."""
        return False

    def fingerprint(self, found: DetectedCheckpoint) -> str | None:  # type: ignore[override]
        """It is the actor's, so that it stays the same while the other roles are being saved."""
        actor = self.find(found.data, ACTOR)
        return actor.kind.fingerprint(actor)
