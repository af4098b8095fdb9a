"""The commit rules. A directory is a checkpoint once it has a `.metadata`, and whole from that instant.

Data files are durable before this module runs, and have names of their own. So a commit only has to
switch `.metadata` and the few files with fixed names that belong with it.
"""

import os
import shutil
from collections.abc import Callable, Mapping

from ..format.metadata import DATA_SUFFIX, METADATA
from ..notices import warn_once
from . import files

_SWITCH = f".switch{files.TEMPORARY_SUFFIX}"


class Commit:
    """`contents` maps `.metadata` and its companions to their bytes, or to None where one must not exist."""

    def __init__(self, directory: str, contents: Mapping[str, bytes | None]) -> None:
        self._directory = directory
        self._contents = dict(contents)
        self._staged: dict[str, str | None] = {}

    def stage(self) -> None:
        """Write the files under temporary names. May run while the data is being written."""
        try:
            while self._contents:
                name, content = self._contents.popitem()
                if name != METADATA and not self._is_link(name) and content == _read(self._path(name)):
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

    def publish(self, is_current: Callable[[str], bool]) -> None:
        """Commit, then delete the data files that are not `is_current`."""
        replacing = files.exists(self._path(METADATA))
        try:
            if replacing and len(self._staged) > 1:
                self._switch_together()
            self._rename_into_place()
            files.sync_ancestors(self._directory)
        except BaseException:
            if not replacing:
                files.remove(self._path(METADATA))
            self.discard()
            raise
        self._remove_stale(is_current)

    def discard(self) -> None:
        for temporary in filter(None, self._staged.values()):
            files.remove(temporary)

    def _path(self, *names: str) -> str:
        return os.path.join(self._directory, *names)

    def _is_link(self, name: str) -> bool:
        return os.path.islink(self._path(name))

    def _rename_into_place(self) -> None:
        for name in sorted(self._staged, key=lambda name: name == METADATA):
            if name == METADATA:  # every other name, the data files' too, must be durable first
                files.sync_directory(self._directory)
            if temporary := self._staged[name]:
                files.publish(temporary, self._path(name))
            elif os.path.lexists(self._path(name)):
                os.unlink(self._path(name))
        files.sync_directory(self._directory)

    def _switch_together(self) -> None:
        """Replace several files in one step, so that old and new are never seen mixed.

        Each name becomes a link through one symlink, which then turns from the old files to the new.
        """
        old = self._copy_aside({name: self._path(name) for name in self._staged})
        new = self._copy_aside(self._staged)
        try:
            self._link(_SWITCH, old)
        except OSError as error:
            if error.errno not in files.UNSUPPORTED:
                raise
            warn_once(f"{self._directory} refuses symlinks; replacing its files one by one", key="symlink")
            return
        for name in self._staged:
            self._link(name, os.path.join(_SWITCH, name))
        self._link(_SWITCH, new)

    def _copy_aside(self, sources: Mapping[str, str | None]) -> str:
        folder = files.temporary_name(self._path("aside"))
        os.mkdir(folder)
        for name, source in sources.items():
            if source and (content := _read(source)) is not None:
                files.write_new(os.path.join(folder, name), content)
        files.sync_directory(folder)
        files.sync_directory(self._directory)
        return os.path.basename(folder)

    def _link(self, name: str, target: str) -> None:
        temporary = files.temporary_name(self._path(name))
        os.symlink(target, temporary)
        os.replace(temporary, self._path(name))
        files.sync_directory(self._directory)

    def _remove_stale(self, is_current: Callable[[str], bool]) -> None:
        try:
            names = os.listdir(self._directory)
        except OSError as error:
            warn_once(f"cannot list {self._directory} to remove files of earlier saves: {error}")
            return
        for name in names:
            if name.endswith(DATA_SUFFIX) and not is_current(name):
                files.remove(self._path(name))
            elif name.endswith(files.TEMPORARY_SUFFIX) or name == f"{METADATA}.tmp":
                files.remove(self._path(name))
                shutil.rmtree(self._path(name), ignore_errors=True)


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return None
