"""Saving a step again. Several saves can't replace a directory at once, so the new one gets a new name."""

import functools

from ..format.manifest import STEP_MANIFEST
from ..integrity.kinds import UNKNOWN, find
from .catalog import Catalog
from .retention import delete


def begin_version(catalog: Catalog, step: int) -> str:
    """Make a directory for the step that no other save has, mark it as unfinished, and return its path."""
    catalog.run.make()
    with catalog.run.locked():
        name = catalog.naming.name(step)
        last = max(map(_version, _versions(catalog, name)), default=0)
        store = catalog.run.child(f"{name}-v{last + 1}" if last else name)
        store.make()
        store.write(STEP_MANIFEST, b"")
    return store.path


def newest_version(catalog: Catalog, name: str) -> str:
    """Return the name of this step's last committed save, even if that is damaged."""
    for version in reversed(_versions(catalog, name)):
        if not catalog.is_unfinished(version, catalog.examine(version, brief=True)):
            return version
    return name


def delete_earlier_versions(catalog: Catalog, name: str) -> None:
    """They stay if they are known to be damaged or have an unknown format, or if the new one is not whole."""
    earlier = [other for other in _versions(catalog, name) if _version(other) < _version(name)]
    lineage = catalog.recorded()
    if earlier and name in lineage.line(lineage.head) and not catalog.examine(name, brief=True).flaw():
        for other in earlier:
            if find(catalog.run, other).kind is not UNKNOWN:
                delete(catalog, other)


def _versions(catalog: Catalog, name: str) -> list[str]:
    step_of = functools.partial(catalog.naming.step, catalog.run)
    names = [other for other in catalog.run.entries() or () if step_of(other) == step_of(name)]
    return sorted(names, key=_version)


def _version(name: str) -> int:
    return int(name.partition("-v")[2] or 1)
