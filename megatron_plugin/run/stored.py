"""A stored step that is being loaded, with or without a manifest."""

from ..errors import DamagedCheckpointError, LoadError
from ..format.manifest import STEP_MANIFEST
from ..integrity.formats.step import read_small_file, read_step_manifest
from ..stores import Store

DEFAULT_PART = "state"


class StoredStep:
    """A plain DCP directory counts as a step that has only the default part."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._manifest = read_step_manifest(store) if store.exists(STEP_MANIFEST) else None

    def path_of_part(self, name: str) -> str:
        parts = self._manifest.parts if self._manifest else {DEFAULT_PART: ""}
        if name not in parts:
            raise LoadError(f"{self._store.path} has no save named {name!r}, only {sorted(parts)}")
        return self._store.path_of(name) if self._manifest else self._store.path

    def read(self, name: str) -> bytes:
        if not self._manifest or name not in self._manifest.files:
            raise LoadError(f"{self._store.path} has no file named {name!r}")
        try:
            return read_small_file(self._store, self._manifest, name)
        except DamagedCheckpointError as error:  # It was checked a moment ago, and one rank can't fall back.
            raise LoadError(str(error)) from None
