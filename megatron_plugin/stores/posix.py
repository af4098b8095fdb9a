"""A directory on a mounted filesystem."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import TypeVar

from ..errors import DamagedCheckpointError
from ..format.index import check_name
from ..format.metadata import DATA_SUFFIX, METADATA
from ..util.paths import Location, absolute
from ..util.threads import within
from . import files, filesystems
from .base import CLAIM_SUFFIX, DELETING, Commit, Entry, Storage, Store, Target
from .commit import PosixCommit
from .input_file import InputFile, reading
from .lock import DirectoryLock

T = TypeVar("T")

_RETIRED_SUFFIX = ".fast-ckpt-deleting"


class PosixStore(Store):
    takes_claims = True

    def __init__(self, path: Location, timeout: float | None = None) -> None:
        self.path, self.timeout = absolute(path), timeout
        self._retired_in_place: list[str] = []

    def child(self, name: str) -> "PosixStore":
        return PosixStore(self.path_of(name), self.timeout)

    def identity(self) -> str:
        return self._reading("", os.path.realpath)

    def storage(self) -> Storage:
        return self._reading("", filesystems.storage_of)

    def entries(self) -> dict[str, Entry] | None:
        return self._reading("", _entries)

    def exists(self, name: str) -> bool:
        return self._reading(name, files.exists)

    def size(self, name: str) -> int:
        return self._reading(name, _size)

    def read(self, name: str, limit: int, *, tail: bool = False) -> bytes:
        def read(path: str) -> bytes:
            with _opening(path), open(path, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                file.seek(max(0, size - limit) if tail else 0)
                return file.read(min(size, limit))

        return self._reading(name, read)

    def open(self, name: str, *, uncached: bool = False) -> InputFile:
        def open_file(path: str) -> InputFile:
            with _opening(path):
                return InputFile(path, uncached=uncached)

        return self._reading(name, open_file)

    def make(self) -> Hashable:
        def make(path: str) -> int:
            os.makedirs(path, exist_ok=True)
            return os.stat(path).st_dev

        return self._bounded("", make)

    def target(self, backend: str) -> Target:
        return self._bounded("", lambda path: filesystems.choose(path, backend))

    def create(self, name: str, size: int, target: Target) -> files.NewFile:
        return files.NewFile(self.path_of(name), direct=target.backend == "direct", reserve=size)

    def link(self, name: str, source: Store, source_name: str) -> bool:
        return isinstance(source, PosixStore) and self._bounded(
            name, lambda path: files.link(source.path_of(source_name), path)
        )

    def claim(self, name: str) -> bool:
        def claim(path: str) -> bool:
            with files.naming(path):
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
            if files.exists(self.path_of(METADATA)):  # This spares a listing of every rank's files.
                return False
            others = set(os.listdir(self.path)) - {name}
            return not any(other.endswith((DATA_SUFFIX, CLAIM_SUFFIX, METADATA)) for other in others)

        return self._bounded(name, claim)

    def commit(
        self, contents: Mapping[str, bytes | None], data_files: Collection[str], own_files: Collection[str]
    ) -> Commit:
        return PosixCommit(self.path, contents, data_files, own_files, self.timeout)

    def write(self, name: str, content: bytes) -> None:
        self._bounded(name, lambda path: files.replace_durably(path, content))

    def rename(self, name: str, new_name: str) -> None:
        self._bounded(name, files.sync_file)
        self._bounded(name, lambda path: files.publish(path, self.path_of(new_name)))
        self._bounded("", files.sync_directory)

    def sync(self) -> None:
        for name, entry in (self.entries() or {}).items():
            if entry.is_directory and not entry.is_link:
                self.child(name).sync()
            elif not entry.is_directory and not name.endswith(DATA_SUFFIX):  # those are durable already
                with contextlib.suppress(FileNotFoundError):
                    self._bounded(name, files.sync_file)
        self._bounded("", files.sync_directory)
        self._bounded("", files.sync_ancestors)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        lock = within(self.timeout, self.path, lambda: DirectoryLock(self.path), undo=DirectoryLock.close)
        try:
            yield
        finally:
            self._bounded("", lambda _: lock.close())

    def remove(self, name: str) -> None:
        files.remove(self.path_of(name))

    def retire(self, name: str) -> None:
        def retire(path: str) -> None:
            retired = self.path_of(f".{name}.{files.token()}{_RETIRED_SUFFIX}")
            try:
                os.rename(path, retired)
            except OSError:  # object-store mounts can't rename a directory
                with contextlib.suppress(FileNotFoundError):
                    os.close(
                        os.open(os.path.join(path, DELETING), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
                    )
                    os.unlink(os.path.join(path, METADATA))
                    files.sync_directory(path)
                self._retired_in_place.append(name)
            files.sync_directory(self.path)

        self._bounded(name, retire)

    def reclaim(self) -> list[OSError]:
        renamed = [name for name in self.entries() or {} if name[0] == "." and name.endswith(_RETIRED_SUFFIX)]
        names, self._retired_in_place, errors = renamed + self._retired_in_place, [], []
        for name in names:
            try:
                for inner in set(os.listdir(self.path_of(name))) - {DELETING}:  # which goes last
                    files.remove(self.path_of(f"{name}/{inner}"))
                shutil.rmtree(self.path_of(name))
            except NotADirectoryError:  # The checkpoint is one file.
                files.remove(self.path_of(name))
            except FileNotFoundError:  # another job is at it too
                continue
            except OSError as error:
                error.filename = self.path_of(name)
                errors.append(error)
        return errors

    def _bounded(self, name: str, action: Callable[[str], T]) -> T:
        path = self.path_of(name) if name else self.path
        return within(self.timeout, path, lambda: action(path))

    def _reading(self, name: str, action: Callable[[str], T]) -> T:
        check_name(name)
        with reading(self.path_of(name) if name else self.path):
            return self._bounded(name, action)


def _entries(path: str) -> dict[str, Entry] | None:
    try:
        with os.scandir(path) as entries:
            return {entry.name: Entry(_is_directory(entry), entry.is_symlink()) for entry in entries}
    except (FileNotFoundError, NotADirectoryError):
        return None


def _is_directory(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError as error:
        if error.errno not in (errno.ELOOP, errno.EACCES):  # a link that leads nowhere for us
            raise
        return False


def _size(path: str) -> int:
    with _missing_is_damage(path):
        status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise DamagedCheckpointError(f"{path} is not a regular file")
    return status.st_size


@contextlib.contextmanager
def _opening(path: str) -> Iterator[None]:
    _size(path)  # opening a pipe would hang
    with _missing_is_damage(path):
        yield


@contextlib.contextmanager
def _missing_is_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedCheckpointError(f"{path} is missing") from None
