"""The commit rules. A directory is a checkpoint once it has a `.metadata`, and whole from that instant.

Data files are durable before this module runs, under names that the earlier checkpoint does not use. So a
commit only has to switch `.metadata` and the few files with fixed names that belong with it.
"""

import contextlib
import errno
import os
import shutil
import time
from collections.abc import Collection, Mapping

from ..errors import SaveError
from ..format.metadata import DATA_SUFFIX, METADATA, tag_in
from ..util.notices import warn_once
from . import files
from .base import CLAIM_SUFFIX, Storage
from .filesystems import storage_of
from .lock import DirectoryLock

_SWITCH = f".switch{files.TEMPORARY_SUFFIX}"
# NFS may serve a listing from its cache for a minute.
_LONGEST_LAG_S = 65.0
_LOOK_AGAIN_S = 0.1


class PosixCommit:
    def __init__(
        self,
        directory: str,
        contents: Mapping[str, bytes | None],
        data_files: Collection[str],
        own_files: Collection[str],
        timeout: float | None,
    ) -> None:
        self._directory = directory
        self._contents = dict(contents)
        self._data_files, self._own_files = set(data_files), set(own_files)
        self._lag_s = min(_LONGEST_LAG_S, timeout / 2) if timeout else _LONGEST_LAG_S
        self._staged: dict[str, str | None] = {}
        self._scaffolding: list[str] = []

    def stage(self) -> None:
        try:
            # `.metadata` first: another job's commit from then on removes it, and so stops this one.
            for name in sorted(self._contents, key=lambda name: name != METADATA):
                content = self._contents.pop(name)
                if name != METADATA and self._holds(name, content):
                    if content is not None:
                        files.sync_file(self._path(name))
                elif content is None:
                    self._staged[name] = None
                else:
                    self._staged[name] = temporary = files.temporary_name(self._path(name))
                    files.write_new(temporary, content)
        except BaseException:
            self.discard()
            raise

    def publish(self, *, may_lack_files: bool = False) -> bool:
        deadline = time.monotonic() + self._lag_s
        while True:
            with contextlib.ExitStack() as held:
                try:
                    held.callback(DirectoryLock(self._directory).close)
                    missing = self._missing_files()
                    ready = not missing or may_lack_files
                    if not ready and time.monotonic() > deadline:
                        raise self._not_shared(min(missing))
                    old = {name: _read(self._path(name)) for name in self._staged if ready}
                except BaseException:
                    self._remove_own_files()
                    raise
                if ready:
                    self._replace(old)
                    self._remove_stale()
                    # A listing may lag, but a name that is asked for is looked up on the server.
                    return not all(os.path.exists(self._path(name)) for name in missing)
            time.sleep(_LOOK_AGAIN_S)

    def discard(self) -> None:
        for path in (*filter(None, self._staged.values()), *self._scaffolding):
            _remove(path)

    def _path(self, name: str) -> str:
        return os.path.join(self._directory, name)

    def _holds(self, name: str, content: bytes | None) -> bool:
        return not os.path.islink(self._path(name)) and content == _read(self._path(name))

    def _missing_files(self) -> set[str]:
        present = set(os.listdir(self._directory))
        staged = {os.path.basename(path) for path in self._staged.values() if path}
        if not present >= staged | self._own_files:
            raise SaveError(
                f"this save's files in {self._directory} were removed before its commit, as happens when "
                "another job saves to the same directory. Give each job a directory of its own"
            )
        return self._data_files - present

    def _not_shared(self, missing: str) -> SaveError:
        return SaveError(
            f"{missing}, which another rank wrote, has not appeared in {self._directory} after "
            f"{self._lag_s:g} s. That path must be the same shared storage on every rank"
        )

    def _replace(self, old: dict[str, bytes | None]) -> None:
        try:
            if old[METADATA] is not None and len(self._staged) > 1:
                self._switch_together(old)
            self._rename_into_place()
            files.sync_ancestors(self._directory)
        except BaseException:
            with contextlib.suppress(OSError):  # then every file stays, as either checkpoint may need it
                self._restore(old)
                self._remove_own_files()
            raise

    def _restore(self, old: dict[str, bytes | None]) -> None:
        if _SWITCH in map(os.path.basename, self._scaffolding):
            self._link(_SWITCH, os.path.basename(self._scaffolding[0]))
        for name in sorted(old, key=lambda name: name != METADATA):
            if self._holds(name, content := old[name]):
                continue
            if content is None:
                os.unlink(self._path(name))
            else:
                files.replace_durably(self._path(name), content)
        if old[METADATA] is not None:  # or a power loss could bring back a `.metadata` without its files
            files.sync_directory(self._directory)

    def _remove_own_files(self) -> None:
        self.discard()
        claims = [self._path(name) for name in self._own_files if name.endswith(CLAIM_SUFFIX)]
        has_lost_its_claim = not all(map(os.path.exists, claims))
        for name in self._data_files:
            if tag_in(name) or not has_lost_its_claim:  # Or the name may be another save's by now.
                files.remove(self._path(name))

    def _rename_into_place(self) -> None:
        for name in sorted(self._staged, key=lambda name: name == METADATA):
            if name == METADATA:  # every other name, the data files' too, must be durable first
                files.sync_directory(self._directory)
            if temporary := self._staged[name]:
                files.publish(temporary, self._path(name))
            elif os.path.lexists(self._path(name)):
                os.unlink(self._path(name))
        files.sync_directory(self._directory)

    def _switch_together(self, old: Mapping[str, bytes | None]) -> None:
        """Replace several files in one step, so that old and new are never seen mixed.

        Each name becomes a link through one symlink, which then turns from the old files to the new.
        """
        before = self._copy_aside(old)
        try:
            self._link(_SWITCH, before)
        except OSError as error:
            # Some FUSE mounts answer whatever they lack with EIO.
            is_fuse = error.errno == errno.EIO and storage_of(self._directory) is Storage.UNKNOWN
            if error.errno not in files.UNSUPPORTED and not is_fuse:
                raise
            warn_once(f"{self._directory} refuses symlinks; replacing its files one by one", key="symlink")
            return
        self._scaffolding.append(self._path(_SWITCH))
        after = self._copy_aside({name: _read(path) if path else None for name, path in self._staged.items()})
        for name in self._staged:
            self._link(name, os.path.join(_SWITCH, name))
        self._link(_SWITCH, after)

    def _copy_aside(self, contents: Mapping[str, bytes | None]) -> str:
        self._scaffolding.append(folder := files.temporary_name(self._path("aside")))
        os.mkdir(folder)
        for name, content in contents.items():
            if content is not None:
                files.write_new(os.path.join(folder, name), content)
        files.sync_directory(folder)
        files.sync_directory(self._directory)
        return os.path.basename(folder)

    def _link(self, name: str, target: str) -> None:
        self._scaffolding.append(temporary := files.temporary_name(self._path(name)))
        os.symlink(target, temporary)
        os.replace(temporary, self._path(name))
        files.sync_directory(self._directory)

    def _remove_stale(self) -> None:
        try:
            names = os.listdir(self._directory)
        except OSError as error:
            warn_once(f"cannot list {self._directory} to remove files of earlier saves: {error}")
            return
        for name in set(names) - self._data_files:
            if name.endswith((DATA_SUFFIX, files.TEMPORARY_SUFFIX)) or name == f"{METADATA}.tmp":
                _remove(self._path(name))


def _remove(path: str) -> None:
    files.remove(path)
    if not path.endswith(DATA_SUFFIX):
        shutil.rmtree(path, ignore_errors=True)


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None
