"""The one answer to "is it whole?". Runs none of a checkpoint's code, and needs no framework."""

from ..errors import DamagedCheckpointError
from ..format.lineage import LINEAGE_FILE, MAX_LINEAGE_BYTES, Lineage
from ..stores.base import Store
from .formats.base import CheckRequest, Checkup, Problem
from .kinds import MISSING, UNKNOWN, find

__all__ = ["Checkup", "Problem", "examine"]


def examine(
    run: Store,
    name: str,
    *,
    contents: bool = False,
    untrusted: bool = False,
    brief: bool = False,
) -> Checkup:
    """Check the structure and the small files of the checkpoint `name`, and with `contents` every CRC.

    Damage is returned. An I/O error says nothing about the checkpoint, and raises `LoadError`.
    A `brief` check of the structure has the same verdict, at a cost per file rather than per shard. Its
    index is abridged, so its problems name one item of each damaged file.
    """
    assert not (brief and (contents or untrusted))
    checkup = Checkup(found := find(run, name))
    if found.kind is MISSING:
        checkup.problems.append(Problem(name, None, "it is missing"))
    elif found.kind is UNKNOWN and _was_committed(run, name):
        checkup.problems.append(Problem(name, None, "the files that were committed here are missing"))
    elif found.kind.is_checkable:
        found.kind.check(checkup, CheckRequest(run, name, contents, untrusted, brief))
    return checkup


def _was_committed(run: Store, name: str) -> bool:
    """The plugin commits only formats that it knows."""
    try:
        node = Lineage.parse(run.read(LINEAGE_FILE, MAX_LINEAGE_BYTES)).nodes.get(name)
    except (ValueError, DamagedCheckpointError):  # there is none, or the catalog warns of it
        return False
    return bool(node and node.committed)
