"""Which local steps a resume may take, and why it takes no other. Runs on the first rank, and only reads."""

from collections.abc import Mapping
from typing import NamedTuple

from ..distributed.ranks import some
from ..runs.catalog import Catalog
from ..runs.choice import Choice
from .line import Base, read_line, read_token
from .manifest import FAILED_LOAD_PREFIX, Manifest
from .recovery import Holders, NodeInventory, holders_of

# One failure may have had a passing cause, such as a node that died.
_MOST_FAILED_LOADS = 2


class LocalCandidate(NamedTuple):
    manifest: Manifest
    holders: Holders
    steps_spared: int
    notes: list[str]


class Findings(NamedTuple):
    candidates: list[LocalCandidate]  # the newest first
    refused: dict[int, str]  # why, by step
    loss: str | None  # if local steps were made, and no manifest is left to tell of them


class Candidates:
    def __init__(self, run: Catalog, inventories: Mapping[str, list[NodeInventory]]) -> None:
        """`inventories` are by host, in the order of the nodes."""
        self._run, self._inventories = run, inventories
        self._token = read_token(run.run)
        self._line = read_line(run.run, self._token)

    def after(self, shared: Choice | None, damaged: Mapping[str, str], last_step: int | None) -> Findings:
        """`shared` is what a job without the tier would take, or None if nothing there is whole."""
        shared_step = step_of(self._run, shared.name if shared else None)
        restart = self._rolled_back_to()
        candidates, refused = [], {}
        for manifest in self._manifests():
            step, base, notes = manifest.step, (manifest.base, manifest.base_mark), []
            is_ours = manifest.token == self._token
            if is_ours and step > shared_step and self._continues(base, shared, damaged):
                spared = step - shared_step
            elif is_ours and base == restart:
                spared = step - step_of(self._run, manifest.base)
                if shared and shared.name:
                    notes = [f"{shared.name} is passed over, as the run was rolled back from it"]
            else:
                if step > shared_step:
                    why = (
                        "continues a checkpoint that the run has left" if is_ours else "is of an earlier job"
                    )
                    refused[step] = f"local step {step} {why}"
                continue
            holders = holders_of([_files(manifest, held) for held in self._inventories.values()])
            if last_step is not None and step >= last_step:
                # A framework that has nothing left to train may end without a save.
                refused[step] = f"local step {step} leaves nothing to train, and so no final save"
            elif sum(name.startswith(FAILED_LOAD_PREFIX) for name in holders) >= _MOST_FAILED_LOADS:
                refused[step] = f"local step {step} has failed to load in {_MOST_FAILED_LOADS} jobs"
            else:
                candidates.append(LocalCandidate(manifest, holders, spared, notes))
        # A node that was away may hold an older save of the same step.
        candidates.sort(key=lambda c: (c.manifest.step, sum(map(len, c.holders.values()))), reverse=True)
        loss = None if candidates or refused else self._loss(shared, shared_step, damaged, restart)
        return Findings(candidates, refused, loss)

    def ignored(self) -> Findings:
        """For a job that was told where to start, and has loaded that."""
        start = step_of(self._run, self._run.last_own[0])
        steps = [manifest.step for manifest in self._manifests() if manifest.step > start]
        return Findings([], {step: f"local step {step} is not what was asked for" for step in steps}, None)

    def _manifests(self) -> list[Manifest]:
        found = [held.manifest for each in self._inventories.values() for held in each if held.manifest]
        return list({(manifest.step, manifest.token, manifest.mark): manifest for manifest in found}.values())

    def _continues(self, base: Base, shared: Choice | None, damaged: Mapping[str, str]) -> bool:
        if shared and base == (shared.name, shared.mark):
            return True
        if base[0] not in damaged:
            return False
        node = self._run.view().lineage.nodes.get(base[0] or "")
        return not node or node.fingerprint == base[1]

    def _rolled_back_to(self) -> Base | None:
        """Where the line began, if that was a rollback and no job has moved the trackers since."""
        line = self._line
        return line.start if line and line.abandoned and line.abandoned == self._run.newest() else None

    def _loss(
        self, shared: Choice | None, shared_step: int, damaged: Mapping[str, str], restart: Base | None
    ) -> str | None:
        empty = [host for host, held in self._inventories.items() if not held]
        if self._line:
            base = self._line.last_base
            is_lost = base is not None and (base == restart or self._continues(base, shared, damaged))
        else:  # only files without their manifest can tell
            steps = [held.step for each in self._inventories.values() for held in each]
            is_lost = bool(self._token and empty) and max(steps, default=0) > shared_step
        where = f", and none at all is on {some(empty)}" if empty else ""
        return f"no local step after {shared_step} is whole{where}" if is_lost else None


def step_of(run: Catalog, name: str | None) -> int:
    return (run.naming.step(*run.place(name)) or 0) if name else 0


def _files(manifest: Manifest, inventory: list[NodeInventory]) -> list[str]:
    held = next((held for held in inventory if held.step == manifest.step), None)
    return held.files if held and manifest.is_among(held.files) else []
