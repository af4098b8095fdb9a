"""Which checkpoint continues which, and which were found damaged.

`fast_ckpt_lineage.json` is replaced atomically, under the lock, and only by a job that saves to that run.
It has `format` (1), `head` (the last checkpoint that was committed) and `checkpoints`, which lists parents
first. Each entry has:

- `step`, and `parent`, the name of the nearest remaining checkpoint that it continues.
- `fingerprint`, the CRC-32 of the last 4 KiB of its `.metadata`, its manifest or its one file. It differs
  if the trainer's own code saves over the checkpoint.
- `committed`, which says whether the plugin committed it rather than found it.
- `damage`, which is what a resume found wrong. An intact load or a new save clears it.

If the file is lost or unusable, all checkpoints are ordered by number, but never past a readable tracker.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

LINEAGE_FILE = "fast_ckpt_lineage.json"
MAX_LINEAGE_BYTES = 64 << 20
_FORMAT = 1


class Node(NamedTuple):
    step: int | None
    fingerprint: str | None
    parent: str | None
    committed: bool = False  # by the plugin, rather than found in the directory
    damage: str | None = None


@dataclass
class Lineage:
    """A forest of checkpoints by name. `head` is the last that was committed, or its nearest ancestor."""

    nodes: dict[str, Node] = field(default_factory=dict)
    head: str | None = None

    def line(self, name: str | None) -> Iterator[str]:
        """The checkpoint and all that it continues, newest first."""
        while name is not None:
            yield name
            name = self.nodes[name].parent if name in self.nodes else None

    def drop(self, names: set[str]) -> None:
        """What continued one of these now continues its nearest remaining ancestor."""

        def remaining(name: str | None) -> str | None:
            return next((ancestor for ancestor in self.line(name) if ancestor not in names), None)

        if not names:
            return
        self.head = remaining(self.head)
        self.nodes = {
            name: node._replace(parent=remaining(node.parent)) if node.parent in names else node
            for name, node in self.nodes.items()
            if name not in names
        }

    def content(self) -> bytes:
        nodes = {name: node._asdict() for name, node in self.nodes.items()}
        return json.dumps({"format": _FORMAT, "head": self.head, "checkpoints": nodes}).encode() + b"\n"

    @classmethod
    def parse(cls, content: bytes) -> "Lineage":
        """Raises `ValueError`, saying why."""
        lineage = cls()
        try:
            document: Any = json.loads(content)
            if document["format"] != _FORMAT:
                raise ValueError("a later release wrote it")
            for name, fields in document["checkpoints"].items():
                node = Node(**fields)
                # Parents come first, which also rules out a circle.
                if not (node.parent is None or node.parent in lineage.nodes) or not _is_typed(node):
                    raise ValueError(f"its entry for {name[:100]!r} is wrong")
                lineage.nodes[name] = node
            if (head := document["head"]) is not None and head not in lineage.nodes:
                raise ValueError("its head is not listed")
        except (LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"it is malformed ({type(error).__name__})") from error
        lineage.head = head
        return lineage


def _is_typed(node: Node) -> bool:
    texts = all(isinstance(text, str | None) for text in (node.fingerprint, node.damage))
    return texts and isinstance(node.step, int | None)
