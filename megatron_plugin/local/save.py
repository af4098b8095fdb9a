"""One save to the local tier."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

from zlib_ng.zlib_ng import crc32

from ..distributed.ranks import Ranks
from ..errors import SaveError
from ..format.metadata import DATA_SUFFIX
from ..format.trackers import Position
from ..saving.checkpointer import Checkpointer
from ..saving.plan import Contents
from ..stores.files import TEMPORARY_SUFFIX, chunks_of
from ..stores.node import NodeStore
from .manifest import MANIFEST, Manifest, files_in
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
        """Collective. The trainer's own files go to the nodes that keep this one's copies.

        Beside shards, they are small and the first rank's. Without any, each node may have some.
        """
        doing = f"saving {self.store.path}"
        is_sender = ranks.is_first if self._parts else self._nodes.is_leader
        # No node sends before all have listed their own files, which the copies will lie among.
        names = ranks.on_each(lambda: self._own_files() if is_sender else [], doing=doing)
        crcs = ranks.on_each(lambda: {name: self._send(name) for name in names}, doing=doing)
        of_each_node = [crcs] if self._parts else ranks.gather_to_first(crcs)
        ranks.on_each(lambda: self._publish(of_each_node) if ranks.is_first else None, doing=doing)
        self._on_commit(self._name)

    def _own_files(self) -> list[str]:
        entries = self.store.entries() or {}
        folders = [name for name in entries if entries[name].is_directory and name not in self._parts]
        if folders and self._parts:
            raise SaveError(f"the framework has added the directory {folders[0]}, which can't be copied")
        return [name for name in files_in(self.store) if not name.endswith((DATA_SUFFIX, TEMPORARY_SUFFIX))]

    def _publish(self, of_each_node: list[dict[str, int]]) -> None:
        data_files = [
            os.path.join(name, file) for name, part in self._parts.items() for file in part.data_files
        ]
        crcs = {name: crc for crcs in of_each_node for name, crc in crcs.items()}
        self.store.write(MANIFEST, self._describe(self.step, data_files, crcs).content())
        self._send(MANIFEST)

    def _send(self, name: str) -> int:
        """Return the file's CRC."""
        os.chmod(path := self.store.path_of(name), 0o600)
        crc, size = 0, self.store.size(name)
        with contextlib.ExitStack() as cleanup:
            uploads = []
            for peer in self._peers:
                uploads.append(upload := peer.create(name, size))
                cleanup.callback(upload.abandon)
            for chunk in chunks_of(path, self.store.timeout):
                crc = crc32(chunk, crc)
                for upload in uploads:
                    upload.write(chunk, 0)
            for upload in uploads:
                upload.finish()
        return crc
