"""Removes what killed saves left in a bucket, where unfinished uploads are paid for and never seen."""

import collections
import posixpath
from datetime import datetime

from ..errors import LoadError, describe
from ..format.metadata import DATA_SUFFIX, METADATA, tag_in
from ..format.names import COMMON_FILE, FORMAT_FILE
from ..stores.base import DELETING
from ..stores.files import TEMPORARY_SUFFIX
from ..stores.lock import LOCK_FILE
from ..stores.objects.bucket import prefix_of
from ..stores.objects.commit import STAND_IN_SUFFIX
from ..stores.objects.store import ObjectStore
from ..util.notices import warn
from .catalog import Catalog


def remove_killed_saves(catalog: Catalog) -> None:
    """Only what our writer began before this job first reached the bucket, and no checkpoint needs."""
    for series, store in catalog.series.items():
        if isinstance(store, ObjectStore) and store.bucket.first_reached:
            try:
                # Some servers round their times down.
                _sweep(catalog, series, store, store.bucket.first_reached.replace(microsecond=0))
            except (OSError, LoadError) as error:
                warn(f"could not remove what killed saves left in {store.path}: {describe(error)}")


def _sweep(catalog: Catalog, series: str, store: ObjectStore, before: datetime) -> None:
    bucket, key = store.bucket, store.key_of("")
    folders = collections.defaultdict[str, dict[str, bool]](dict)  # whether each of its objects is old
    for path, stored in bucket.tree(key).items():
        folder, _, name = path.partition("/")
        if name:
            folders[folder][name] = stored.modified < before
    for folder, is_old in folders.items():
        if folder.endswith(TEMPORARY_SUFFIX):  # a probe's
            unneeded = set(is_old)
        elif catalog.naming.step(store, folder) is not None and all(is_old.values()):
            unneeded = _unneeded(catalog, posixpath.join(series, folder), set(is_old))
        else:
            continue
        bucket.delete([store.key_of(f"{folder}/{name}") for name in unneeded if is_old[name]])
    for upload in bucket.unfinished(prefix := prefix_of(key)):
        folder, _, name = upload.key[len(prefix) :].rpartition("/")
        is_ours = tag_in(name) and catalog.naming.step(store, folder.partition("/")[0]) is not None
        if is_ours and upload.began < before:
            bucket.abort(upload)


def _unneeded(catalog: Catalog, name: str, files: set[str]) -> set[str]:
    if DELETING in files and METADATA not in files:
        return files
    files = {file for file in files if "/" not in file}
    tags = {file: tag for file in files if (tag := tag_in(file))}
    scaffolding = {file for file in files if file.endswith(TEMPORARY_SUFFIX) or file == LOCK_FILE}
    if METADATA not in files:
        is_ours = files and files <= {*tags, *scaffolding, FORMAT_FILE, COMMON_FILE}
        return files if is_ours and catalog.is_unfinished(name, catalog.examine(name)) else set()
    has_stocks_files = any(file.endswith(DATA_SUFFIX) for file in files - tags.keys())
    if not scaffolding and len(set(tags.values())) + has_stocks_files < 2:
        return set()  # the usual case, which needs no look at `.metadata`
    checkup = catalog.examine(name)
    if checkup.problems or not checkup.index:  # damage is evidence
        return set()
    stands_in = not set(checkup.found.names) <= files
    spared = {file for file in scaffolding if stands_in and file.endswith(STAND_IN_SUFFIX)}
    return (tags.keys() - checkup.index.file_ends.keys()) | (scaffolding - spared)
