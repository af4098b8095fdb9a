"""How verl's driver and its workers, which share no process group, agree on an asynchronous step.

The driver invites the workers to return early. Each role that accepts leaves a mark until it is durable, and
withdraws the invitation if it fails. The driver moves the tracker once no mark is left.
"""

import glob
import os
from pathlib import Path

_INVITATION, _MARK_SUFFIX = ".fast-ckpt-driver-waits", ".fast-ckpt-pending"


class Handshake:
    def __init__(self, step: str) -> None:
        self._step = Path(step)

    def invite(self) -> None:
        self._step.mkdir(parents=True, exist_ok=True)
        for mark in self._marks():  # A killed job has left them.
            mark.unlink()
        (self._step / _INVITATION).touch()

    def withdraw(self) -> None:
        (self._step / _INVITATION).unlink(missing_ok=True)

    def is_invited(self) -> bool:
        return (self._step / _INVITATION).exists()

    def accept(self, role: str) -> bool:
        if is_invited := self.is_invited():
            self._mark(role).touch()
        return is_invited

    def finish(self, role: str) -> None:
        self._mark(role).unlink(missing_ok=True)

    def is_pending(self, roles: list[str]) -> bool:
        """It asks for each name, because a network filesystem's listing may lag."""
        return any(self._mark(role).exists() for role in roles)

    def _mark(self, role: str) -> Path:
        return self._step / f".{os.path.basename(role)}{_MARK_SUFFIX}"

    def _marks(self) -> list[Path]:
        return [Path(path) for path in glob.glob(f"{glob.escape(str(self._step))}/.*{_MARK_SUFFIX}")]
