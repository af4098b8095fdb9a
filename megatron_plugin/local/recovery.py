"""Finds what the surviving nodes hold, checks it, and makes the missing copies again. Collective."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from ..errors import DamagedCheckpointError, LoadError, describe
from ..notices import warn
from ..ranks import attempt
from ..runs.checkup import examine
from ..runs.namings import MegatronNaming
from ..stores.node import NodeStore
from ..stores.peer_server import receive_file
from .manifest import MANIFEST, Manifest, crc_of, read_manifest
from .nodes import Nodes

T = TypeVar("T")
Holders = dict[str, list[int]]  # the nodes that have each file


class Held(NamedTuple):
    """One checkpoint's directory on one node."""

    name: str
    files: list[str]
    manifest: Manifest | None


class Recovery:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes, self._root, self._ranks = nodes, nodes.root, nodes.ranks

    def inventories(self) -> list[list[Held]]:
        """Each node's, on the first rank."""

        def inventory() -> list[Held]:
            stores = {name: self._root.child(name) for name in MegatronNaming().names(self._root)}
            return [
                Held(name, list(store.entries() or ()), read_manifest(store))
                for name, store in stores.items()
            ]

        return self._from_leaders(inventory)

    def restore(self, manifest: Manifest, holders: Holders) -> NodeStore:
        """A store that reads all of the checkpoint. Raises `DamagedCheckpointError` if there is none."""
        nodes, store = self._nodes, self._root.child(manifest.name)
        self._ranks.on_each(
            functools.partial(self._fetch_small_files, manifest, holders) if nodes.is_leader else tuple,
            doing=f"step {manifest.step}",
            raises=DamagedCheckpointError,
        )
        whole = self._ranks.from_first(
            holders_of(self._from_leaders(functools.partial(self._whole_files, manifest)))
        )
        if lost := [name for name in manifest.data_files if name not in whole]:
            raise DamagedCheckpointError(f"step {manifest.step} has no whole copy of {lost[0]}")
        if nodes.is_leader:
            self._copy_again(manifest, whole)
        self._ranks.agree(None, doing=f"copying step {manifest.step}", raises=LoadError)
        elsewhere = {
            name: nodes.directory(held[self._ranks.rank % len(held)], manifest.name)
            for name, held in whole.items()
            if nodes.own not in held
        }
        return NodeStore(store.path, store.timeout, elsewhere)

    def _from_leaders(self, action: Callable[[], list[T]]) -> list[list[T]]:
        """By node, on the first rank. A node whose disk fails holds nothing."""
        result, error = attempt(action) if self._nodes.is_leader else (None, None)
        if error:
            warn(f"cannot read {self._root.path} on {self._nodes.hosts[self._nodes.own]}: {describe(error)}")
        gathered: list[Any] = self._ranks.gather_to_first(result or [])
        return [gathered[members[0]] for members in self._nodes.members] if gathered else []

    def _fetch_small_files(self, manifest: Manifest, holders: Holders) -> None:
        """The framework reads them by their path, on every node."""
        store, own = self._root.child(manifest.name), self._nodes.own
        for name, crc in manifest.small_files.items():
            sources = [node for node in holders.get(name, ()) if node != own]
            while crc_of(store, name) != crc:
                if not sources:
                    raise DamagedCheckpointError(f"there is no whole copy of {name}")
                with contextlib.suppress(LoadError):
                    self._fetch(sources.pop(own % len(sources)), manifest, name)
        if read_manifest(store) != manifest:  # a spare, so a full disk does without
            content = manifest.content()
            receive_file(store.path_of(MANIFEST), len(content), lambda to, at: _copy(to, content, at))

    def _whole_files(self, manifest: Manifest) -> list[str]:
        checkup = examine(self._root, manifest.name, contents=True)
        flawed = {problem.file for problem in checkup.problems}
        for name in flawed & set(checkup.found.names):
            warn(f"{name} of local step {manifest.step} is damaged on {self._nodes.hosts[self._nodes.own]}")
        return sorted(set(manifest.data_files) & set(checkup.found.names) - flawed) if checkup.index else []

    def _copy_again(self, manifest: Manifest, whole: Holders) -> None:
        """Until each file is on as many nodes as a save would put it, the emptiest first."""
        nodes, store = self._nodes, self._root.child(manifest.name)
        load = [sum(node in held for held in whole.values()) for node in range(len(nodes.hosts))]
        for name, held in sorted(whole.items()):
            others = sorted((node for node in range(len(load)) if node not in held), key=load.__getitem__)
            takers = others[: max(0, nodes.copies + 1 - len(held))]
            for node in takers:
                load[node] += 1
            if nodes.own not in held:
                store.remove(name)  # a damaged one
            if nodes.own in takers:
                _, error = attempt(functools.partial(self._fetch, held[0], manifest, name))
                if error:
                    warn(f"could not copy {name} of local step {manifest.step} again: {describe(error)}")

    def _fetch(self, node: int, manifest: Manifest, name: str) -> None:
        with contextlib.closing(self._nodes.directory(node, manifest.name).open(name)) as file:
            path = self._root.child(manifest.name).path_of(name)
            if failure := receive_file(path, file.size, file.read_into):
                raise failure


def holders_of(files_by_node: list[list[str]]) -> Holders:
    holders: Holders = {}
    for node, names in enumerate(files_by_node):
        for name in names:
            holders.setdefault(name, []).append(node)
    return holders


def _copy(target: memoryview, content: bytes, offset: int) -> None:
    target[:] = content[offset : offset + len(target)]
