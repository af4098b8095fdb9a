"""A prefix in a bucket, as a directory."""

import contextlib
import errno
import io
import os
import posixpath
import random
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import TypeVar

from ...config import SETTINGS
from ...errors import DamagedCheckpointError
from ...format.index import MAX_METADATA_BYTES, check_name
from ...format.metadata import METADATA
from ...format.names import COMMON_FILE, INTEGRITY_FILE, LIGHTNING_STATE
from ...util.notices import warn_once
from ...util.threads import beside, within
from ..base import DELETING, Commit, Entry, Storage, Store, Target
from ..files import temporary_name
from ..input_file import reading
from ..lock import LOCK_FILE
from .addresses import Address
from .bucket import ABSENT, Bucket, Stored, Undecided, bucket_for, prefix_of
from .commit import REPLACING, ObjectCommit, stand_ins
from .lease import Lease
from .transfers import Download, Upload

T = TypeVar("T")
_USUAL_METADATA_BYTES = 256 << 20
_APPEND_TRIES = 20
_MAY_HAVE_STAND_INS = (COMMON_FILE, INTEGRITY_FILE, LIGHTNING_STATE)


class ObjectStore(Store):
    """A directory exists as long as it holds an object."""

    def __init__(self, url: str, address: Address, timeout: float | None = None) -> None:
        self.path, self.timeout, self._address = url, timeout, address
        self._client_timeout: float = timeout or SETTINGS["timeout"].default  # type: ignore[assignment]
        self._retired: list[tuple[str, set[str]]] = []

    @property
    def bucket(self) -> Bucket:
        return bucket_for(self._address.bucket, self._client_timeout)

    def key_of(self, name: str) -> str:
        return posixpath.normpath(f"/{self._address.key}/{name}").lstrip("/")

    def child(self, name: str) -> "ObjectStore":
        url = self.path_of(name).rstrip("/").removesuffix("/.")
        child = ObjectStore(url, self._address._replace(key=self.key_of(name)), self.timeout)
        child._client_timeout = self._client_timeout
        return child

    def identity(self) -> str:
        return self.bucket.url(self.key_of(""))

    def storage(self) -> Storage:
        return Storage.OBJECT

    def entries(self) -> dict[str, Entry] | None:
        def listed(key: str) -> dict[str, Entry] | None:
            objects, folders = self.bucket.folder(key)
            names = [*objects, *stand_ins(self.bucket, prefix_of(key), objects)]
            found = dict.fromkeys(names, Entry(False, False)) | dict.fromkeys(folders, Entry(True, False))
            return found or None

        return self._reading("", listed)

    def exists(self, name: str) -> bool:
        def exists(key: str) -> bool:
            others = [beside(lambda: any(self.bucket.folder(key))), beside(lambda: bool(self._stand_in(key)))]
            try:
                return bool(key and self.bucket.head(key)) or any(other.result() for other in others)
            except PermissionError:  # a policy on `run/*` does not cover the key `run`
                return others[0].result() or self._is_listed(key)

        return self._reading(name, exists)

    def size(self, name: str) -> int:
        return self._on_object(name, self._head)[1].size

    def read(self, name: str, limit: int, *, tail: bool = False) -> bytes:
        def read(key: str) -> bytes:
            if tail and self.bucket.name.provider != "azure":
                with contextlib.suppress(OSError):  # which the longer way meets again
                    return self.bucket.get_end(key, limit)
            if tail and (size := self._head(key)[1].size) > limit:
                self.bucket.get_range(key, size - limit, limit, (end := io.BytesIO()).write)
                return end.getvalue()
            return self.bucket.get(key, limit)[0]

        return self._on_object(name, read)

    def read_metadata(self) -> bytes:
        """Asks for its size only if that may be past the limit."""
        content = self.read(METADATA, _USUAL_METADATA_BYTES)
        return content if len(content) < _USUAL_METADATA_BYTES else super().read_metadata()

    def open(self, name: str, *, uncached: bool = False) -> Download:
        key, stored = self._on_object(name, self._head)
        return Download(self.bucket, key, stored.size, self.path_of(name))

    def make(self) -> Hashable:
        return self.bucket

    def target(self, backend: str) -> Target:
        self.check_writable()
        return Target("object", Storage.OBJECT)

    def check_writable(self) -> None:
        if not any(prefix_of(self.key_of("")).startswith(known) for known in self.bucket.writable):
            self.probe()

    def probe(self, passed: Callable[[str], object] = id) -> None:
        """Raise if a save or a load would. `passed` hears of "write", "multipart", "list" and "read"."""
        self._bounded("", lambda key: self._probe(key, passed))

    def create(self, name: str, size: int, target: Target) -> Upload:
        return Upload(self.bucket, self.key_of(name), size, target)

    def commit(
        self, contents: Mapping[str, bytes | None], data_files: Collection[str], own_files: Collection[str]
    ) -> Commit:
        return ObjectCommit(self.bucket, self.key_of(""), contents, data_files, own_files)

    def write(self, name: str, content: bytes) -> None:
        self._bounded(name, lambda key: self.bucket.put(key, content))

    def append(self, name: str, content: bytes) -> None:
        """By writing all of it again, unless another job has meanwhile."""

        def append(key: str) -> None:
            for tries_left in reversed(range(_APPEND_TRIES)):
                try:
                    before, stored = self.bucket.get(key, MAX_METADATA_BYTES)
                except FileNotFoundError:
                    before, stored = b"", None
                with contextlib.suppress(*[FileExistsError] if tries_left else []):
                    self.bucket.put(key, before + content, only_if=stored or ABSENT)
                    return
                time.sleep(random.SystemRandom().uniform(0, 0.2))

        self._bounded(name, append)

    def rename(self, name: str, new_name: str) -> None:
        self._bounded(name, lambda key: self.bucket.move(key, self.key_of(new_name)))

    def sync(self) -> None:
        """An object is durable once it exists."""

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        lease = within(
            self.timeout, self.path, lambda: Lease(self.bucket, self.key_of(LOCK_FILE)), undo=Lease.close
        )
        try:
            yield
        finally:
            self._bounded("", lambda _: lease.close())

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            self.bucket.try_to_delete([self.key_of(name)])

    def retire(self, name: str) -> None:
        def retire(key: str) -> None:
            self.bucket.check_deletable(key, "removing a checkpoint")
            if self.bucket.head(key):  # a checkpoint that is one file
                return self.bucket.delete([key])
            self.bucket.put(f"{key}/{DELETING}", b"")
            self.bucket.delete([f"{key}/{METADATA}"])
            # Listed now: a later save of this name must keep its objects.
            self._retired.append((key, set(self.bucket.tree(key)) - {DELETING}))

        self._bounded(name, retire)

    def reclaim(self) -> list[OSError]:
        retired, self._retired, errors = self._retired, [], []
        for key, names in retired:
            try:
                if not self.bucket.head(f"{key}/{METADATA}"):
                    self.bucket.delete([f"{key}/{name}" for name in names])
                    self.bucket.delete([f"{key}/{DELETING}"])
            except OSError as error:
                errors.append(error)
        return errors

    def _probe(self, key: str, passed: Callable[[str], object]) -> None:
        """Does all that a save and a load will do, on one small object."""
        bucket, folder = self.bucket, temporary_name(posixpath.join(key, "probe"))
        with self._explaining("cannot write there"):
            stored = bucket.put(probe := f"{folder}/probe", b"", only_if=ABSENT)
            try:
                bucket.put(probe, b"", only_if=stored)
            except FileExistsError:
                bucket.give_up_conditions()
            # A role that may not read gets `Undecided`, and a better message below.
            with contextlib.suppress(FileExistsError, Undecided):
                bucket.put(probe, b"", only_if=ABSENT)
                bucket.give_up_conditions()
        try:
            passed("write")
            with self._explaining("cannot upload in parts there (with SSE-KMS, that needs kms:Decrypt)"):
                try:
                    bucket.put(probe, b"probe", use_multipart=True)
                finally:  # a start whose reply was lost leaves one too
                    bucket.abort_uploads_of(probe)
            passed("multipart")
            with self._explaining("cannot list there"):
                bucket.folder(folder)
            passed("list")
            with self._explaining("cannot read there"):
                modified = bucket.get(probe, len(b"probe"))[1].modified
            passed("read")
        finally:
            try:
                bucket.delete([probe])
            except PermissionError as error:
                bucket.has_refused_deletion = True
                warn_once(
                    f"nothing can be deleted in {self.path}, so `keep` frees nothing and leftovers stay: "
                    f"{error.strerror}",
                    key=f"undeletable {bucket.url('')}",
                )
        bucket.first_reached = bucket.first_reached or modified
        bucket.writable.add(prefix_of(key))

    @contextlib.contextmanager
    def _explaining(self, problem: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, f"{problem}: {error.strerror}", self.path) from None

    def _is_listed(self, key: str) -> bool:
        """For a key that may be listed but not read. If its parent is closed too, it is only a folder."""
        folder, name = posixpath.split(key)
        with contextlib.suppress(PermissionError):
            return name in self.bucket.folder(folder)[0]
        return False

    def _head(self, key: str) -> tuple[str, Stored]:
        if not (stored := key and self.bucket.head(key)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), self.bucket.url(key))
        return key, stored

    def _stand_in(self, key: str) -> str | None:
        folder, name = posixpath.split(key)
        if name not in _MAY_HAVE_STAND_INS or not self.bucket.head(prefix_of(folder) + REPLACING):
            return None
        stand_in = stand_ins(self.bucket, prefix_of(folder), self.bucket.folder(folder)[0]).get(name)
        return stand_in and prefix_of(folder) + stand_in

    def _on_object(self, name: str, action: Callable[[str], T]) -> T:
        def act(key: str) -> T:
            with contextlib.suppress(FileNotFoundError):
                return action(key)
            if stand_in := self._stand_in(key):
                return action(stand_in)
            raise DamagedCheckpointError(f"{self.path_of(name)} is missing")

        return self._reading(name, act)

    def _bounded(self, name: str, action: Callable[[str], T]) -> T:
        return within(
            self.timeout, self.path_of(name) if name else self.path, lambda: action(self.key_of(name))
        )

    def _reading(self, name: str, action: Callable[[str], T]) -> T:
        check_name(name)
        with reading(self.path_of(name) if name else self.path):
            return self._bounded(name, action)
