"""The one answer to "is it whole?". Runs none of a checkpoint's code, and needs no framework."""

from collections.abc import Callable

from ..errors import DamagedCheckpointError
from ..format.lineage import LINEAGE_FILE, MAX_LINEAGE_BYTES, Lineage
from ..format.manifest import STEP_MANIFEST
from ..format.metadata import METADATA
from ..format.names import NEMO_WEIGHTS
from ..stores.base import Store
from .formats.base import CheckRequest, Checkup, DetectedCheckpoint, Problem, ValueFindings, ValuesRequest
from .formats.dcp import DCP
from .formats.step import STEP_FINGERPRINT_PREFIX
from .kinds import MISSING, UNKNOWN, find

__all__ = ["Checkup", "Problem", "check_share", "examine"]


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
    elif found.kind is UNKNOWN and _committed_fingerprint(run, name):
        checkup.problems.append(Problem(name, None, "the files that were committed here are missing"))
    elif _has_lost_its_manifest(run, name, found):
        checkup.problems.append(Problem(STEP_MANIFEST, None, "it is missing"))
    elif found.kind.is_checkable:
        found.kind.check(checkup, CheckRequest(run, name, contents, untrusted, brief))
    return checkup


def check_share(run: Store, name: str, is_mine: Callable[[str, int], bool]) -> ValueFindings:
    """Compare one rank's share of a checkpoint with its CRCs. The findings name files by their paths."""
    checkup = Checkup(found := find(run, name))
    if found.kind is MISSING or (found.kind is DCP and METADATA in found.names):  # Shards need their index.
        checkup = examine(run, name)
    values = checkup.check_values(ValuesRequest(is_mine=is_mine))
    values.problems = [it._replace(file=found.data.path_of(it.file)) for it in checkup.problems]
    values.unchecked_files = list(map(found.data.path_of, values.unchecked_files))
    for inner in found.kind.inner(found):
        inside = check_share(found.data, inner, is_mine)
        values.problems += inside.problems
        values.unchecked_files += inside.unchecked_files
        values.nbytes += inside.nbytes
    return values


def _has_lost_its_manifest(run: Store, name: str, found: DetectedCheckpoint) -> bool:
    """Without its manifest, a step with a save named `weights` looks like one of NeMo's checkpoints."""
    looks_like_nemos = found.data.path == run.child(name).path_of(NEMO_WEIGHTS)
    return looks_like_nemos and _committed_fingerprint(run, name).startswith(STEP_FINGERPRINT_PREFIX)


def _committed_fingerprint(run: Store, name: str) -> str:
    """It is empty unless the plugin has committed `name`, which it does only in formats that it knows."""
    try:
        node = Lineage.parse(run.read(LINEAGE_FILE, MAX_LINEAGE_BYTES)).nodes.get(name)
    except (ValueError, DamagedCheckpointError):  # there is none, or the catalog warns of it
        return ""
    return (node.fingerprint or "") if node and node.committed else ""
