"""The commit rules in a bucket, where nothing is renamed: one conditional put of `.metadata` decides.

A file with a fixed name, such as `common.pt`, can't change in that same request. While it is replaced it is
missing, so that no reader mixes two saves, and we read a stand-in that is named for its `.metadata`.
"""

import contextlib
import hashlib
from collections.abc import Collection, Iterator, Mapping

from ...errors import SaveError, describe
from ...format.index import MAX_METADATA_BYTES
from ...format.metadata import DATA_SUFFIX, METADATA
from ...format.names import FORMAT_FILE
from ...util.notices import warn_once
from ...util.threads import in_thread
from ..files import TEMPORARY_SUFFIX
from ..lock import LOCK_FILE
from .bucket import ABSENT, Bucket, Stored, prefix_of
from .lease import Lease

STAND_IN_SUFFIX = f".stand-in{TEMPORARY_SUFFIX}"
# Exists while stand-ins may, so that a reader need not list every rank's objects to find out.
REPLACING = f".replacing{STAND_IN_SUFFIX}"


def stand_in_name(name: str, metadata: bytes) -> str:
    return f".{name}.{hashlib.sha256(metadata).hexdigest()[:16]}{STAND_IN_SUFFIX}"


def stand_ins(bucket: Bucket, prefix: str, listed: Collection[str]) -> dict[str, str]:
    """For each file that a killed replacement has left missing, the object that holds its content."""
    if METADATA not in listed or not (found := [name for name in listed if name.endswith(STAND_IN_SUFFIX)]):
        return {}
    metadata = bucket.get(prefix + METADATA, MAX_METADATA_BYTES)[0]
    real = {name[1:].removesuffix(STAND_IN_SUFFIX).rpartition(".")[0]: None for name in found}
    named = {name: stand_in_name(name, metadata) for name in real if name not in listed}
    return {name: stand_in for name, stand_in in named.items() if stand_in in found}


class ObjectCommit:
    def __init__(
        self,
        bucket: Bucket,
        key: str,
        contents: Mapping[str, bytes | None],
        data_files: Collection[str],
        own_files: Collection[str],
    ) -> None:
        self._bucket, self._key, self._prefix = bucket, key, prefix_of(key)
        self._companions = dict(contents)
        self._metadata = self._companions.pop(METADATA) or b""
        self._data_files, self._own_files = set(data_files), set(own_files)
        self._scaffolding: list[str] = []
        self._may_be_committed = False

    def stage(self) -> None:
        if content := self._companions.get(FORMAT_FILE):  # all saves have the same, so it harms no other
            with contextlib.suppress(FileExistsError):
                self._bucket.put(self._prefix + FORMAT_FILE, content, only_if=ABSENT)
                del self._companions[FORMAT_FILE]
                self._scaffolding.append(FORMAT_FILE)

    def publish(self, *, may_lack_files: bool = False) -> bool:
        # This save's own uploads have ended, so any that is listed is left over.
        uploads = in_thread(lambda: self._bucket.unfinished(self._prefix))
        try:
            listed = self._listed(may_lack_files)
            if self._is_alone(listed):
                self._put_metadata(ABSENT)
            else:
                with contextlib.closing(Lease(self._bucket, self._prefix + LOCK_FILE)) as lease:
                    self._replace(listed := self._listed(may_lack_files), lease)
        except BaseException:
            self._remove_own_files()
            raise
        with self._tidying():
            for upload in uploads.result():
                if "/" not in (name := upload.key[len(self._prefix) :]) and name.endswith(DATA_SUFFIX):
                    self._bucket.abort(upload)
        return bool(self._data_files - listed.keys())

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            listed = self._bucket.folder(self._key)[0] if FORMAT_FILE in self._scaffolding else {}
            is_needed = any(
                n == METADATA or n.endswith(DATA_SUFFIX) for n in listed.keys() - self._data_files
            )
            self._delete([name for name in self._scaffolding if not (name == FORMAT_FILE and is_needed)])

    def _listed(self, may_lack_files: bool) -> dict[str, Stored]:
        listed = self._bucket.folder(self._key)[0]
        if not listed.keys() >= self._own_files | set(self._scaffolding):
            raise self._rival()
        if (missing := self._data_files - listed.keys()) and not may_lack_files:
            raise SaveError(
                f"{min(missing)}, which another rank wrote, is not in {self._bucket.url(self._key)}. "
                "Every rank must reach the same bucket at the same endpoint"
            )
        return listed

    def _is_alone(self, listed: Collection[str]) -> bool:
        """Then the commit touches no other object, and needs no lock."""
        return set(listed) <= {*self._data_files, *self._scaffolding} and not any(self._companions.values())

    def _replace(self, listed: dict[str, Stored], lease: Lease) -> None:
        in_place = {name: name for name in self._companions if name in listed}
        sources = stand_ins(self._bucket, self._prefix, listed) | in_place
        old = {name: self._get(sources[name]) if name in sources else None for name in self._companions}
        changed = {
            name: new
            for name, new in self._companions.items()
            if new != old[name] or (new and name not in listed)
        }
        current = self._bucket.head(self._prefix + METADATA) if METADATA in listed else None
        if current and changed:
            self._switch(changed, old, current, lease)
        else:
            self._set(changed)
            lease.confirm()
            self._put_metadata(current or ABSENT)
            self._scaffolding = []
        with self._tidying():
            stale = [name for name in listed if name.endswith((DATA_SUFFIX, TEMPORARY_SUFFIX))]
            lease.confirm()
            self._delete({*stale, *self._scaffolding} - {*self._data_files, FORMAT_FILE})

    def _switch(
        self, new: dict[str, bytes | None], old: dict[str, bytes | None], current: Stored, lease: Lease
    ) -> None:
        old_metadata = self._get(METADATA)
        self._bucket.check_deletable(self._key, f"replacing this checkpoint's {min(new)}")
        asides: dict[str, bytes | None] = {REPLACING: b""}
        asides |= {stand_in_name(name, old_metadata): old[name] for name in new if old[name] is not None}
        asides |= {stand_in_name(name, self._metadata): new[name] for name in new if new[name] is not None}
        try:
            self._set(asides)
            lease.confirm()
            self._delete(new)
            self._put_metadata(current)
        except BaseException:
            with contextlib.suppress(OSError):  # then the stand-ins serve whichever checkpoint is there
                if not self._may_be_committed and self._get(METADATA) == old_metadata:
                    self._set({name: old[name] for name in new})
                    self._scaffolding += asides
            raise
        self._scaffolding = list(asides)
        self._set({name: content for name, content in new.items() if content is not None})

    def _put_metadata(self, only_if: Stored | str) -> None:
        try:
            self._bucket.put(self._prefix + METADATA, self._metadata, only_if=only_if)
        except FileExistsError:
            raise self._rival() from None
        except BaseException as error:
            # Unless it was refused, the request may have arrived, or may still.
            self._may_be_committed = not isinstance(error, PermissionError)
            raise
        self._may_be_committed = True

    def _remove_own_files(self) -> None:
        if not self._may_be_committed:
            self.discard()
            with contextlib.suppress(OSError):
                self._delete(self._data_files)

    def _rival(self) -> SaveError:
        return SaveError(
            f"{self._bucket.url(self._key)} was changed before this save's commit, as happens when "
            "another job saves to the same directory. Give each job a directory of its own"
        )

    @contextlib.contextmanager
    def _tidying(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            warn_once(f"cannot remove what earlier saves left: {describe(error)}", key="stale objects")

    def _get(self, name: str) -> bytes:
        return self._bucket.get(self._prefix + name, MAX_METADATA_BYTES)[0]

    def _set(self, contents: Mapping[str, bytes | None]) -> None:
        self._delete([name for name, content in contents.items() if content is None])
        for name, content in contents.items():
            if content is not None:
                self._bucket.put(self._prefix + name, content)

    def _delete(self, names: Collection[str]) -> None:
        self._bucket.delete([self._prefix + name for name in names])
