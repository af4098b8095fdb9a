"""Finds what the surviving nodes hold, checks it, and makes the missing copies again. Collective."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from ..distributed.ranks import attempt
from ..errors import DamagedCheckpointError, LoadError, describe
from ..integrity.checkup import examine
from ..runs.namings import MegatronNaming
from ..stores.node import NodeStore
from ..stores.peer_server import receive_file
from ..stores.posix import PosixStore
from ..util.notices import warn
from .manifest import MANIFEST, Manifest, crc_of, files_in, read_manifest
from .nodes import Nodes, is_full
from .space import add_tracker

T = TypeVar("T")
Holders = dict[str, list[int]]  # the nodes that have each file


class NodeInventory(NamedTuple):
    """One checkpoint's directory on one node."""

    step: int
    files: list[str]
    manifest: Manifest | None


class Recovery:
    def __init__(self, nodes: Nodes) -> None:
        self._nodes, self._root, self._ranks = nodes, nodes.root, nodes.ranks

    def inventories(self) -> list[list[NodeInventory]]:
        """Each node's, on the first rank."""

        def inventory() -> list[NodeInventory]:
            naming = MegatronNaming()
            stores = {naming.step(self._root, n) or 0: self._root.child(n) for n in naming.names(self._root)}
            return [
                NodeInventory(step, files_in(store), read_manifest(store)) for step, store in stores.items()
            ]

        return self._from_leaders(inventory)

    @contextlib.contextmanager
    def restored(self, manifest: Manifest, holders: Holders) -> Iterator[NodeStore]:
        """A store that reads all of the checkpoint. Raises `DamagedCheckpointError` if there is none."""
        nodes, ranks = self._nodes, self._ranks
        with contextlib.ExitStack() as cleanup:
            own_root = ranks.on_each(
                lambda: self._root_with_small_files(manifest, holders, cleanup) if nodes.is_leader else "",
                doing=f"step {manifest.step}",
                raises=DamagedCheckpointError,
            )
            roots = ranks.from_first(self._from_leaders(lambda: [own_root]))
            root = PosixStore(roots[nodes.own][0], self._root.timeout)
            whole = ranks.from_first(
                holders_of(self._from_leaders(lambda: self._whole_files(root, manifest)))
            )
            if lost := [name for name in manifest.data_files if name not in whole]:
                raise DamagedCheckpointError(f"step {manifest.step} has no whole copy of {lost[0]}")
            if nodes.is_leader:
                self._copy_again(manifest, whole, [n for n, r in enumerate(roots) if r == [self._root.path]])
            ranks.agree(None, doing=f"copying step {manifest.step}", raises=LoadError)
            elsewhere = {
                name: nodes.directory(held[ranks.rank % len(held)], manifest.name)
                for name, held in whole.items()
                if nodes.own not in held
            }
            yield NodeStore(root.path_of(manifest.name), root.timeout, elsewhere)

    def _from_leaders(self, action: Callable[[], list[T]]) -> list[list[T]]:
        """By node, on the first rank. A node whose disk fails holds nothing."""
        result, error = attempt(action) if self._nodes.is_leader else (None, None)
        if error:
            warn(f"cannot read {self._root.path} on {self._nodes.hosts[self._nodes.own]}: {describe(error)}")
        gathered: list[Any] = self._ranks.gather_to_first(result or [])
        return [gathered[members[0]] for members in self._nodes.members] if gathered else []

    def _root_with_small_files(
        self, manifest: Manifest, holders: Holders, cleanup: contextlib.ExitStack
    ) -> str:
        """The tier's own directory, or if that is full a temporary one, with links to the data files."""
        own = self._root.child(manifest.name)
        if own.exists("") and not manifest.is_among(own.entries() or ()):
            self._root.retire(manifest.name)
            self._root.reclaim()
        try:
            self._fetch_small_files(self._root, manifest, holders)
            return self._root.path
        except OSError as error:
            if not is_full(error) or not manifest.data_files:  # Then the files to fetch are the large ones.
                raise
        spare = PosixStore(tempfile.mkdtemp(prefix="fast-ckpt-", dir=_roomiest()), self._root.timeout)
        cleanup.callback(shutil.rmtree, spare.path, ignore_errors=True)
        os.mkdir(spare.path_of(manifest.name), 0o700)
        for name in files_in(own):
            os.makedirs(
                os.path.dirname(link := spare.path_of(f"{manifest.name}/{name}")), 0o700, exist_ok=True
            )
            os.symlink(own.path_of(name), link)
        self._fetch_small_files(spare, manifest, holders)
        return spare.path

    def _fetch_small_files(self, root: PosixStore, manifest: Manifest, holders: Holders) -> None:
        """The framework reads them by their path, on every node."""
        store, own = root.child(manifest.name), self._nodes.own
        for name, crc in manifest.small_files.items():
            sources = [node for node in holders.get(name, ()) if node != own]
            while crc_of(store, name) != crc:
                if not sources:
                    raise DamagedCheckpointError(f"there is no whole copy of {name}")
                with contextlib.suppress(LoadError):
                    self._fetch(sources.pop(own % len(sources)), store, name)
        if read_manifest(store) != manifest:  # a spare, so a full disk does without
            content = manifest.content()
            receive_file(store.path_of(MANIFEST), len(content), lambda to, at: _copy(to, content, at))
        add_tracker(root)

    def _whole_files(self, root: PosixStore, manifest: Manifest) -> list[str]:
        parts = sorted({os.path.dirname(name) for name in manifest.data_files})
        whole = {name for part in parts for name in self._whole_in_part(root, manifest, part)}
        return [name for name in manifest.data_files if name in whole]

    def _whole_in_part(self, root: PosixStore, manifest: Manifest, part: str) -> list[str]:
        checkup = examine(root, f"{manifest.name}/{part}".removesuffix("/"), contents=True)
        flawed = {problem.file for problem in checkup.problems}
        for name in flawed & set(checkup.found.names):
            warn(f"{name} of local step {manifest.step} is damaged on {self._nodes.hosts[self._nodes.own]}")
        if not checkup.index:
            return []
        # A rank with nothing to write leaves an empty file, which no load opens and nobody needs to hold.
        chunks = (chunk for entry in checkup.index.tensors.values() for chunk in entry.chunks.values())
        read = {chunk.extent.file for chunk in chunks} | {e.file for e in checkup.index.objects.values()}
        whole = set(checkup.found.names) - flawed
        names = [os.path.basename(name) for name in manifest.data_files if os.path.dirname(name) == part]
        return [os.path.join(part, name) for name in names if name in whole or name not in read]

    def _copy_again(self, manifest: Manifest, whole: Holders, with_room: list[int]) -> None:
        """Until each file is on as many nodes as a save would put it, the emptiest first."""
        nodes, store = self._nodes, self._root.child(manifest.name)
        load = [sum(node in held for held in whole.values()) for node in range(len(nodes.hosts))]
        for name, held in sorted(whole.items()):
            others = sorted((node for node in with_room if node not in held), key=load.__getitem__)
            takers = others[: max(0, nodes.copies + 1 - len(held))]
            for node in takers:
                load[node] += 1
            if nodes.own not in held:
                store.remove(name)  # a damaged one
            if nodes.own in takers:
                _, error = attempt(functools.partial(self._fetch, held[0], store, name))
                if error:
                    warn(f"could not copy {name} of local step {manifest.step} again: {describe(error)}")

    def _fetch(self, node: int, store: PosixStore, name: str) -> None:
        with contextlib.closing(self._nodes.directory(node, os.path.basename(store.path)).open(name)) as file:
            if failure := receive_file(store.path_of(name), file.size, file.read_into):
                raise failure


def _roomiest() -> str:
    places = [
        place for place in (os.environ.get("TMPDIR", ""), "/tmp", "/dev/shm") if os.access(place, os.W_OK)
    ]
    return max(places, key=lambda place: shutil.disk_usage(place).free)


def holders_of(files_by_node: list[list[str]]) -> Holders:
    holders: Holders = {}
    for node, names in enumerate(files_by_node):
        for name in names:
            holders.setdefault(name, []).append(node)
    return holders


def _copy(target: memoryview, content: bytes, offset: int) -> None:
    target[:] = content[offset : offset + len(target)]
