"""One save to the local tier."""

import os
from collections.abc import Callable
from typing import Any

from ..distributed.ranks import Ranks
from ..errors import SaveError
from ..format.metadata import DATA_SUFFIX
from ..format.trackers import Position
from ..saving.checkpointer import Checkpointer
from ..saving.plan import Contents
from ..stores.files import TEMPORARY_SUFFIX
from ..stores.node import NodeStore
from .manifest import MANIFEST, Manifest, crc_of, files_in
from .nodes import Nodes

Describe = Callable[[int, list[str], dict[str, int]], Manifest]


class LocalSave:
    """Call `start` for the shards, and `commit` once they are written and the trainer has added its files."""

    def __init__(
        self,
        step: int,
        nodes: Nodes,
        writer: Checkpointer,
        describe: Describe,
        on_commit: Callable[[str], None],
    ) -> None:
        self.step, self._nodes, self.writer = step, nodes, writer
        self._describe, self._on_commit, self._name = describe, on_commit, Position(step).name
        self.store = NodeStore(nodes.root.path_of(self._name), nodes.root.timeout)
        self._peers = [nodes.directory(node, self._name) for node in nodes.keepers(nodes.own)]
        self.copies = len(self._peers)
        self._parts: dict[str, NodeStore] = {}  # by subdirectory, with "" for the step's own directory

    def start(self, take: Callable[[], Contents], name: str, asynchronous: bool, **more: Any) -> Any:
        """`Checkpointer.start`, into this node's directory and to the nodes that keep its copies."""
        store = self._parts[name] = self.store.child(name)
        peers = [peer.child(name) for peer in self._peers] if name else self._peers
        return self.writer.start(take, store, self._nodes.ranks, asynchronous, copies=peers, **more)

    def commit(self, ranks: Ranks) -> None:
        """Collective. The small files are the first rank's, and go to the nodes that keep its copies."""
        ranks.on_each(lambda: self._publish() if ranks.is_first else None, doing=f"saving {self.store.path}")
        self._on_commit(self._name)

    def _publish(self) -> None:
        store, entries = self.store, self.store.entries() or {}
        if folders := [name for name in entries if entries[name].is_directory and name not in self._parts]:
            raise SaveError(f"the framework has added the directory {folders[0]}, which can't be copied")
        names = [name for name in files_in(store) if not name.endswith((DATA_SUFFIX, TEMPORARY_SUFFIX))]
        data_files = [
            os.path.join(name, file) for name, part in self._parts.items() for file in part.data_files
        ]
        manifest = self._describe(self.step, data_files, {name: crc_of(store, name) or 0 for name in names})
        store.write(MANIFEST, manifest.content())
        for name in (*names, MANIFEST):
            os.chmod(store.path_of(name), 0o600)
            content = store.read(name, store.size(name))
            for peer in self._peers:
                upload = peer.create(name, len(content))
                upload.write(content, 0)
                upload.finish()
