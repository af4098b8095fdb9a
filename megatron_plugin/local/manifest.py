"""What marks a local checkpoint as whole, and ties it to one line of one run.

`fast_ckpt_manifest.json` is written last, on rank 0's node and on those that keep its copies. It has
`format` (1), `crc32` (of `checkpoint` as JSON) and `checkpoint`, which has:

- `token`, which must equal `fast_ckpt_local_token` in the run's directory. A job draws a new one when it
  trains on from anything but a local step.
- `base` and `base_mark`: the name and fingerprint of the shared checkpoint that the step continues.
- `step`, `data_files` and `small_files`, the last with their CRC-32.

One small file is empty and named `fast_ckpt_saved_by_ID`. Every node that took part in the save has it, so
that files of another save of the same step are never mixed in. Beside the token,
`fast_ckpt_local_line.json` notes what the job started from, what a rollback has left, and whether local
steps were made.
"""

from collections.abc import Collection
from typing import NamedTuple

from ..errors import DamagedCheckpointError, LoadError
from ..format.manifest import MAX_MANIFEST_BYTES, seal, unseal
from ..format.trackers import Position
from ..stores import Store, files

MANIFEST = "fast_ckpt_manifest.json"
# These start the names of empty files in a step's directory, and end in a job's random number.
MARK_PREFIX = "fast_ckpt_saved_by_"
FAILED_LOAD_PREFIX = "fast_ckpt_failed_to_load_"


class Manifest(NamedTuple):
    step: int
    token: str
    base: str | None  # the shared checkpoint that it continues
    base_mark: str | None
    data_files: list[str]
    small_files: dict[
        str, int
    ]  # The CRC-32 of each file that every node needs, as the trainer reads it by path.

    @property
    def name(self) -> str:
        return Position(self.step).name

    @property
    def mark(self) -> str | None:
        """Every node that took part in this save has that file. Earlier releases made none."""
        return next((name for name in self.small_files if name.startswith(MARK_PREFIX)), None)

    def is_among(self, files: Collection[str]) -> bool:
        """Whether a node's files are of this save. Another save of the step may have the same names."""
        return not self.mark or self.mark in files

    def content(self) -> bytes:
        return seal(self._asdict())


def read_manifest(store: Store) -> Manifest | None:
    """None if it is missing or damaged."""
    try:
        return Manifest(**unseal(store.read(MANIFEST, MAX_MANIFEST_BYTES)))
    except (DamagedCheckpointError, LoadError, ValueError, TypeError):
        return None


def crc_of(store: Store, name: str) -> int | None:
    try:
        store.size(name)  # Opening a pipe would hang.
        return files.crc_of(store.path_of(name), store.timeout)
    except (DamagedCheckpointError, LoadError, OSError):
        return None


def files_in(store: Store) -> list[str]:
    """Return the relative paths of a step's files, with those in its subdirectories."""
    names = []
    for name, entry in (store.entries() or {}).items():
        inner = store.child(name).entries() or () if entry.is_directory else None
        names += [name] if inner is None else [f"{name}/{file}" for file in inner]
    return names
