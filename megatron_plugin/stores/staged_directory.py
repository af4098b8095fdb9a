"""A directory that is filled under a hidden name, and then gets its own in one rename."""

import contextlib
import errno
import os
import shutil
from collections.abc import Collection

from . import files, libc
from .claims import ClaimedTemporary

_REPLACED_SUFFIX = ".fast-ckpt-replaced"


class StagedDirectory:
    """One process owns it. Its methods may hang, so callers run them on other threads."""

    def __init__(self, path: str) -> None:
        self.path = os.path.realpath(path)  # A link to the directory stays a link.
        self._temporary = ClaimedTemporary(self.path)
        self.hidden_path = self._temporary.path

    def begin(self) -> None:
        """Make the hidden directory, by a rename, which shows whether this filesystem has that."""
        folder = os.path.dirname(self.path)
        os.makedirs(folder, exist_ok=True)
        if os.path.ismount(self.path):
            raise OSError(errno.EBUSY, "a mount point can't be replaced", self.path)
        restore_replaced(folder)
        self._temporary.claim()
        os.mkdir(self.hidden_path)
        os.mkdir(probe := os.path.join(self.hidden_path, "probe"))
        os.rename(probe, f"{probe}d")
        os.rmdir(f"{probe}d")

    def publish(self, superseded: Collection[str]) -> None:
        """Take the place of an earlier directory, and keep its files that are not `superseded`.

        `release` then removes the earlier one. Nothing is synced, unless there is such a directory.
        """
        try:
            os.rename(self.hidden_path, self.path)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
        self._take_over_files(superseded)
        if libc.exchange(self.hidden_path, self.path):  # NFS, Lustre and CephFS have no such call.
            folder, name = os.path.split(self.path)
            os.rename(self.path, aside := os.path.join(folder, f".{name}{_REPLACED_SUFFIX}"))
            try:
                os.rename(self.hidden_path, self.path)
            except BaseException:
                os.rename(aside, self.path)
                raise
            os.rename(aside, self.hidden_path)
        files.sync_directory(os.path.dirname(self.path))

    def release(self) -> None:
        self._temporary.release()

    def _take_over_files(self, superseded: Collection[str]) -> None:
        """The trainer by itself would have written among them, and left them where they are."""
        for name in files.tree(self.path):
            target = os.path.join(self.hidden_path, name)
            if name not in superseded and not os.path.lexists(target):
                os.makedirs(os.path.dirname(target), exist_ok=True)
                try:
                    os.link(os.path.join(self.path, name), target, follow_symlinks=False)
                except OSError:
                    shutil.copy2(os.path.join(self.path, name), target, follow_symlinks=False)
                files.sync_directory(os.path.dirname(target))


def restore_replaced(folder: str) -> None:
    """Finish or undo a replacement that a kill has cut short between its renames."""
    with contextlib.suppress(FileNotFoundError):
        for name in os.listdir(folder):
            if name.startswith(".") and name.endswith(_REPLACED_SUFFIX):
                aside, path = (
                    os.path.join(folder, name),
                    os.path.join(folder, name[1 : -len(_REPLACED_SUFFIX)]),
                )
                if os.path.lexists(path):
                    shutil.rmtree(aside, ignore_errors=True)
                else:
                    os.rename(aside, path)
