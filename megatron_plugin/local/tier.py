"""One job's local tier: when to save there, and whether to resume from there. Every method is collective."""

import contextlib
import secrets
from collections.abc import Callable, Mapping
from typing import TypeVar

from ..errors import ConfigError, DamagedCheckpointError, LoadError, SaveError
from ..ranks import Ranks, attempt, some
from ..runs.catalog import Catalog
from ..runs.choice import Choice
from ..stores import reading_through
from ..stores.base import Storage
from ..strategies.checkpointer import Checkpointer
from ..strategies.megatron_checkpointer import MegatronCheckpointer
from ..timing.record import Alert
from .manifest import TOKEN_FILE, Manifest, read_token
from .nodes import Nodes
from .recovery import Held, Holders, Recovery, holders_of
from .save import LocalSave
from .space import STEPS_HELD, Space

T = TypeVar("T")
_MOST_SKIPPED = 31


class LocalTier:
    def __init__(self, shared: MegatronCheckpointer, run: Catalog) -> None:
        config, ranks = shared.config, Ranks()
        self._shared, self._run, self._ranks = shared, run, ranks
        # Its failures must not reach a shared save, but its blocks are the same, so the state is held once.
        self._writer = Checkpointer(config, shared.clock, shared.resources)
        self.nodes = Nodes(config, self._on_first(run.run.identity), ranks)
        self._space, self._recovery = Space(self.nodes), Recovery(self.nodes)
        self._token: str | None = None  # until the job has begun its line
        self._newest: str | None = None
        self._is_uncommitted, self._failures, self._to_skip = False, 0, 0
        self._found: Manifest | None = None
        self._rejected: dict[int, str] = {}  # why, by step
        self._reading = contextlib.ExitStack()

    def expect(self, nbytes: int) -> None:
        """From a guess at this rank's share, name the nodes that lack the room."""
        nodes = self.nodes
        shares = self._ranks.from_first(self._ranks.gather_to_first(nbytes))
        senders = [
            node for node in range(len(nodes.hosts)) if node == nodes.own or nodes.own in nodes.keepers(node)
        ]
        needed = STEPS_HELD * sum(shares[rank] for node in senders for rank in nodes.members[node])
        if nodes.root.storage() is Storage.MEMORY:
            self._shared.resources.set_aside(needed)
        shortage, _ = attempt(lambda: self._space.shortage(needed))
        if short := self._ranks.from_first(list(filter(None, self._ranks.gather_to_first(shortage)))):
            self._report(
                Alert("local_dir is too small", f"In {self._shared.config.local_dir}, {some(short)}.")
            )

    def save_at(self, step: int) -> LocalSave | None:
        """The save to make now, if one is due. While a shared save holds the blocks, none is."""
        if step % self._shared.config.local_interval:
            return None
        queue = self._shared.queue
        queue.maybe_finalize_async_calls()
        if queue.has_shared_save:
            return None
        queue.maybe_finalize_async_calls(blocking=True)
        if self._is_pausing():
            return None
        if not self._token:
            self.begin(None)
        self._space.keep_only(self._newest)  # a save that failed may have left files
        self._space.wait()
        # No rank may start on a directory that its leader is still to tidy.
        self._ranks.agree(None, doing=f"saving step {step} locally")
        self._is_uncommitted = True
        return LocalSave(step, self.nodes, self._writer, self._describe, self._committed)

    def find(self, shared: Choice | None, damaged: Mapping[str, str]) -> Choice | None:
        """The newest local step that continues the run beyond `shared`, ready to be loaded by its path."""
        self._reading.close()
        inventories = self._recovery.inventories()
        shared_step, candidates = self._on_first(lambda: self._candidates(inventories, shared, damaged))
        self._rejected = self._ranks.from_first(self._rejected)
        self._found, self._shared.clock.steps_spared = None, None
        for manifest, holders in candidates:
            if manifest.step in self._rejected:
                continue
            try:
                store = self._recovery.restore(manifest, holders)
                self._ranks.on_each(self._space.add_tracker, doing="resuming", raises=DamagedCheckpointError)
            except DamagedCheckpointError as error:
                self._rejected[manifest.step] = str(error)
                continue
            self._reading.enter_context(reading_through(store))
            self._found, self._shared.clock.steps_spared = manifest, manifest.step - shared_step
            notes = shared.notes if shared else []
            return Choice(manifest.base, store.path, manifest.base_mark, notes, local_step=manifest.step)
        return None

    def reject(self, choice: Choice, reason: str) -> None:
        self._rejected[choice.local_step or 0] = reason

    def begin(self, loaded: Choice | None) -> None:
        """The resume has ended. Unless it took a local step, the nodes hold only a line that was left."""
        self._reading.close()
        found = self._found if loaded and loaded.local_step else None
        self._token, self._newest = (
            (found.token, found.name) if found else (self._on_first(self._new_token), None)
        )
        self._space.keep_only(self._newest)
        self._space.claim(self._run.run.path, self._token)
        if reasons := [why for step, why in self._rejected.items() if not found or step > found.step]:
            source = loaded.path if loaded and loaded.path else "the start"
            self._report(Alert("Local checkpoints are missing", f"Going on from {source}: {some(reasons)}."))

    def _is_pausing(self) -> bool:
        """Each failure may cost a wait, so after several in a row ever more saves are left out."""
        if self._is_uncommitted:
            self._is_uncommitted, self._failures = False, self._failures + 1
            self._to_skip = min(_MOST_SKIPPED, 2 ** (self._failures - 1) - 1)
        self._to_skip -= 1
        return self._to_skip >= 0

    def _candidates(
        self, inventories: list[list[Held]], shared: Choice | None, damaged: Mapping[str, str]
    ) -> tuple[int, list[tuple[Manifest, Holders]]]:
        run, token = self._run, read_token(self._run.run)
        shared_step = (run.naming.step(*run.place(shared.name)) or 0) if shared and shared.name else 0
        manifests = {
            held.manifest.step: held.manifest
            for inventory in inventories
            for held in inventory
            if held.manifest and held.manifest.token == token and held.manifest.step > shared_step
        }
        candidates, recorded = [], run.view().lineage.nodes if damaged else {}
        for _, manifest in sorted(manifests.items(), reverse=True):
            is_base = shared and (manifest.base, manifest.base_mark) == (shared.name, shared.mark)
            node = recorded.get(manifest.base or "")
            is_lost_base = manifest.base in damaged and (not node or node.fingerprint == manifest.base_mark)
            if is_base or is_lost_base:
                files = [
                    [f for held in each if held.name == manifest.name for f in held.files]
                    for each in inventories
                ]
                candidates.append((manifest, holders_of(files)))
        if token and not manifests:
            self._note_silence(inventories, shared_step)
        return shared_step, candidates

    def _note_silence(self, inventories: list[list[Held]], shared_step: int) -> None:
        """No manifest has survived, so only the nodes' emptiness tells that something was lost."""
        if empty := [host for host, held in zip(self.nodes.hosts, inventories, strict=True) if not held]:
            self._rejected[1 << 62] = (
                f"no local step after {shared_step} is whole, and none at all is on {some(empty)}"
            )

    def _describe(self, step: int, data_files: list[str], small_files: dict[str, int]) -> Manifest:
        return Manifest(step, self._token or "", *self._run.last_own, data_files, small_files)

    def _committed(self, name: str) -> None:
        self._newest, self._is_uncommitted, self._failures = name, False, 0
        self._space.keep_only(name)

    def _new_token(self) -> str:
        self._run.run.make()
        self._run.run.write(TOKEN_FILE, (token := secrets.token_hex(16)).encode())
        return token

    def _on_first(self, action: Callable[[], T]) -> T:
        return self._ranks.on_first(action, doing=f"the local tier of {self._run.run.path}", raises=LoadError)

    def _report(self, alert: Alert) -> None:
        self._shared.clock.report(alert, self._run.run.path)


def start_tier(shared: MegatronCheckpointer, run: Catalog | None, *, writes_shards: bool) -> LocalTier | None:
    """None if it is not asked for, or with an alert if a node's disk or network does not allow it."""
    if not shared.config.local_dir:
        return None
    if not run or not writes_shards:
        raise ConfigError("local_dir needs a save directory that is a path, and our writer for torch_dist")
    try:
        return LocalTier(shared, run)
    except SaveError as error:
        shared.clock.report(Alert("Local checkpoint failed", f"This job makes none: {error}"), run.run.path)
        return None
