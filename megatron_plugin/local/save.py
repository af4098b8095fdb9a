"""One save to the local tier."""

import functools
import os
import time
from collections.abc import Callable
from typing import Any

from ..errors import SaveError
from ..format.metadata import DATA_SUFFIX
from ..format.trackers import Position
from ..mcore.contents import of_whole_state
from ..mcore.queue import request_for
from ..saving.checkpointer import Checkpointer
from ..stores.files import TEMPORARY_SUFFIX
from ..stores.node import NodeStore
from ..timing.timed_save import TimedSave
from .manifest import MANIFEST, Manifest, crc_of
from .nodes import Nodes

Describe = Callable[[int, list[str], dict[str, int]], Manifest]


class LocalSave:
    """`write` stands in for `dist_checkpointing.save`. `commit` once the framework has added its files."""

    def __init__(
        self,
        step: int,
        nodes: Nodes,
        writer: Checkpointer,
        describe: Describe,
        on_commit: Callable[[str], None],
    ) -> None:
        self._step, self._nodes, self._writer = step, nodes, writer
        self._describe, self._on_commit, self._name = describe, on_commit, Position(step).name
        self.store = NodeStore(nodes.root.path_of(self._name), nodes.root.timeout)
        self._peers = [nodes.directory(node, self._name) for node in nodes.keepers(nodes.own)]
        self._timed: TimedSave | None = None

    def watch(self, timed: TimedSave) -> None:
        timed.local_copies, timed.path, self._timed = len(self._peers), self.store.path, timed

    def write(self, state: dict[str, Any], directory: Any, strategy: Any = None, **options: Any) -> Any:
        ranks, asynchronous = self._nodes.ranks, bool(options.get("async_sharded_save"))
        take = functools.partial(of_whole_state, state, strategy, options, ranks)
        return self._writer.start(
            take, self.store, ranks, asynchronous, copies=self._peers, hand_out=request_for
        )

    def commit(self) -> None:
        """Collective. The small files are the first rank's, and go to the nodes that keep its copies."""
        ranks, started = self._nodes.ranks, time.monotonic()
        ranks.on_each(self._publish if ranks.is_first else tuple, doing=f"saving {self.store.path}")
        self._on_commit(self._name)
        if self._timed:
            self._timed.watch.phases.commit_s += time.monotonic() - started

    def _publish(self) -> None:
        store, entries = self.store, self.store.entries() or {}
        if folders := [name for name, entry in entries.items() if entry.is_directory]:
            raise SaveError(f"the framework has added the directory {folders[0]}, which can't be copied")
        names = [name for name in entries if not name.endswith((DATA_SUFFIX, TEMPORARY_SUFFIX))]
        manifest = self._describe(
            self._step, store.data_files, {name: crc_of(store, name) or 0 for name in names}
        )
        store.write(MANIFEST, manifest.content())
        for name in (*names, MANIFEST):
            os.chmod(store.path_of(name), 0o600)
            content = store.read(name, store.size(name))
            for peer in self._peers:
                upload = peer.create(name, len(content))
                upload.write(content, 0)
                upload.finish()
