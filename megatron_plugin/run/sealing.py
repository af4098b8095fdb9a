"""The first rank's part in a step of files: its hidden directory, its manifest and its rename."""

import contextlib
import os
import uuid
from collections.abc import Mapping

from ..errors import DamagedCheckpointError
from ..format.manifest import STEP_MANIFEST, MemberFile, StepManifest, seal
from ..format.metadata import METADATA
from ..integrity.formats.step import part_fingerprint, read_step_manifest
from ..stores import files
from ..stores.posix import PosixStore
from ..stores.staged_directory import StagedDirectory


class SealedDirectory:
    """Call `begin`, `seal`, `publish` and `release`. `sync` may come before `publish`, and must after it."""

    def __init__(self, path: str, step: int) -> None:
        self._staged, self._step = StagedDirectory(path), step
        self._folder = self._staged.hidden_path
        self._others: dict[str, tuple[tuple[int, ...], MemberFile]] = {}  # that other code has written
        self._unsynced: set[str] = set()
        self._sealed: tuple[object, object] | None = None

    @property
    def other_bytes(self) -> int:
        return sum(member.size for _, member in self._others.values())

    def begin(self) -> str:
        """Return the hidden directory."""
        self._staged.begin()
        return self._folder

    def seal(self, written: Mapping[str, MemberFile], unlisted: tuple[str, ...]) -> None:
        """List what our writer has `written`, and all else but what starts as in `unlisted`. It may recur."""
        names = set(files.tree(self._folder)) - {STEP_MANIFEST, *written}
        folders = [os.path.dirname(name) for name in names if name.endswith(f"/{METADATA}")]
        parts = {name: part_fingerprint(PosixStore(self._folder), name) for name in sorted(folders)}
        in_parts = {name for name in names if os.path.dirname(name) in parts}
        regular = [name for name in names - in_parts if not os.path.islink(self._path(name))]
        self._others = {name: self._describe(name) for name in regular}
        every = {**written, **{name: member for name, (_, member) in self._others.items()}}
        members = {name: every[name] for name in sorted(every) if not name.startswith(unlisted)}
        if self._sealed == (parts, members):
            return
        self._sealed, manifest = (
            (parts, members),
            StepManifest(self._step, parts, {}, members, uuid.uuid4().hex),
        )
        files.replace_unsynced(self._path(STEP_MANIFEST), seal(manifest._asdict()))
        self._unsynced |= {STEP_MANIFEST, *in_parts}

    def sync(self) -> None:
        """Make durable all but the files of our writer, which their own ranks sync."""
        if self._unsynced:
            folders = {inner for name in files.tree(self._folder) for inner in _folders_above(name)}
            while self._unsynced:
                with contextlib.suppress(FileNotFoundError):
                    files.sync_file(self._path(self._unsynced.pop()))
            for folder in folders:
                with contextlib.suppress(FileNotFoundError):
                    files.sync_directory(self._path(folder))
        if self._folder == self._staged.path:
            with contextlib.suppress(FileNotFoundError):  # The script may have moved the step.
                files.sync_ancestors(self._folder)

    def publish(self) -> None:
        self._staged.publish(superseded=self._files_of_the_earlier_step())
        self._folder = self._staged.path

    def release(self) -> None:
        self._staged.release()

    def _describe(self, name: str) -> tuple[tuple[int, ...], MemberFile]:
        status = os.stat(path := self._path(name))
        if (known := self._others.get(name)) and known[0] == files.version(status):
            return known
        self._unsynced.add(name)
        return files.version(status), MemberFile(status.st_size, files.crc_of(path), 0)

    def _files_of_the_earlier_step(self) -> set[str]:
        """Shards never outlive their `.metadata`, whoever wrote them."""
        store = PosixStore(self._staged.path)
        names = files.tree(store.path)
        folders = {os.path.dirname(name) for name in names if os.path.basename(name) == METADATA}
        superseded = {name for name in names if os.path.dirname(name) in folders}
        with contextlib.suppress(DamagedCheckpointError):
            members = manifest.members if (manifest := read_step_manifest(store)) else {}
            sealed_at = os.stat(store.path_of(STEP_MANIFEST)).st_mtime_ns
            # A script may have written a file of the new step there, before it called the trainer's save.
            present = members.keys() & names
            superseded.update(
                name for name in present if os.lstat(store.path_of(name)).st_mtime_ns <= sealed_at
            )
        return superseded

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)


def _folders_above(name: str) -> list[str]:
    return [folder := os.path.dirname(name), *(_folders_above(folder) if folder else [])]
