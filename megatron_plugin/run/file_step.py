"""A step that is a directory of files under the trainer's own names, which one rename commits.

The trainer fills a hidden directory, and our writer makes its `torch.save` and safetensors files. Once all
ranks are done, the first one adds a manifest and gives the directory its name. So the trainer's own search
never finds half a step, and a step that a power loss has torn fails its manifest.
"""

import contextlib
import enum
import functools
import os
import time
from collections.abc import Callable
from typing import Any

import torch

from ..distributed.ranks import Ranks
from ..errors import SaveError, describe
from ..format.manifest import MemberFile
from ..saving.running import RunningSave
from ..stores import files
from ..stores.posix import PosixStore
from ..stores.unsynced import Pace, UnsyncedStore
from ..torchfiles.contents import FileContents
from ..torchfiles.member_file import MemberFileSave
from ..torchfiles.safetensors_file import SafetensorsContents
from ..torchfiles.torch_file import TorchFileContents
from ..util.notices import warn, warn_once
from ..util.threads import within
from .sealing import SealedDirectory
from .step import Step


class Returns(enum.Enum):
    """How far a save has got when training goes on. A background thread does the rest."""

    DURABLE = enum.auto()
    READABLE = enum.auto()  # under its own name, but not yet durable, as the trainer's own save would be
    COPIED = enum.auto()  # into host memory


class FileStep:
    """`TrainerRun.file_step` makes it. All ranks call `begin`, `publish` and `end` together.

    On the first rank, `when_visible` runs once the step has its name, and `when_durable` after that.
    """

    def __init__(self, step: Step, returns: Returns, pace: Pace) -> None:
        self.path = step.given_path
        self.folder = step.path  # where the files are now
        self.returns = returns
        self.when_visible: list[Callable[[], object]] = []
        self.when_durable: list[Callable[[], object]] = []
        self.unlisted: tuple[str, ...] = ()  # Files that start so may change later, and get no CRC.
        self.timed = step.timed
        self._step, self._doing = step, f"saving {step.path}"
        self._directory: SealedDirectory | None = None  # on the first rank
        self._pace = pace
        self._number = 0  # the same on all ranks
        self._is_active = self._is_published = False
        self._written: dict[str, tuple[os.stat_result, int]] = {}  # by this rank, with their CRCs
        self._pending: dict[str, RunningSave] = {}
        self._error: BaseException | None = None

    @property
    def is_active(self) -> bool:
        """False if the trainer saves as it would without us, and is only timed."""
        return self._is_active

    @property
    def is_local(self) -> bool:
        return self._step.is_local

    def begin(self) -> None:
        ranks, number = self.timed.ranks, int(files.token(), 16)
        if self.is_local:
            self._is_active, (self._number,) = True, ranks.agree(None, number, doing=self._doing)
            return
        if self.timed.config.backend == "stock":
            if self.timed.config.keep:
                warn_once("the keep setting does nothing here, as the trainer's own saves are not durable")
            return
        folder, is_taken, obstacle = ranks.on_first(self._make_directory, doing=self._doing)
        self._number, is_blind = ranks.agree(None, number, not os.path.isdir(folder), doing=self._doing)
        if obstacle or is_blind or not ranks.have_the_same(self.path, doing=self._doing):
            self._release()
            warn_once(
                f"{self.path} can't be committed as one step: {obstacle or 'the ranks do not share it'}. "
                "The trainer's own code saves it, without checksums, keep or asynchronous, and is only timed",
                key="no file step",
            )
            return
        self._is_active, self.folder = True, folder
        if is_taken and self.returns is Returns.READABLE:  # Only a durable step may replace another.
            self.returns = Returns.DURABLE

    def fail(self, error: BaseException) -> None:
        """Note this rank's failure, which `end` raises on all."""
        self._error = self._error or error

    def redirect(self, path: Any) -> Any:
        """Where the trainer must write what it means to put at `path`."""
        if self._is_active and isinstance(path, str | os.PathLike):
            absolute = os.path.abspath(path)
            if absolute == self.path or absolute.startswith(os.path.join(self.path, "")):
                return self.folder + absolute.removeprefix(self.path)
        return path

    def holds(self, path: Any) -> bool:
        """Whether `path`, which has been redirected, lies in the step."""
        is_path = self._is_active and isinstance(path, str | os.PathLike)
        return is_path and os.path.abspath(path).startswith(os.path.join(self.folder, ""))

    def torch_save(self, value: object, path: Any, *args: Any, **options: Any) -> None:
        """Stands in for `torch.save`."""
        is_zip = options in ({}, {"_use_new_zipfile_serialization": True}) and not args
        if not (is_zip and self._save(lambda: TorchFileContents(value), path)):
            torch.save(value, path, *args, **options)

    def save_safetensors(self, state: Any, path: Any, metadata: Any) -> bool:
        """Return False if the library must save it. A trainer may remove an empty file at once."""
        fits = SafetensorsContents.fits(state, metadata) and bool(state)
        return fits and self._save(lambda: SafetensorsContents(state, metadata), path)

    def publish(self) -> None:
        """Give the step its name before its block ends, for code that reads or changes it in there."""
        if self._is_active and not self.is_local and not self._is_published:
            assert self.returns is not Returns.COPIED
            self._commit(self.timed.ranks)

    def end(self) -> None:
        timed = self.timed
        if not self._is_active:
            hooks = self.when_visible + self.when_durable if timed.ranks.is_first else []
            timed.ranks.on_each(lambda: _call_each(hooks), doing=self._doing)
            timed.last_steps.clear()  # Nothing shows that the step is durable, so nothing is deleted for it.
            return
        timed.watch.asynchronous = self.returns is Returns.COPIED
        if self.is_local:
            timed.ranks.agree(self._error, doing=self._doing)
            self._step.finish_in_background(self._number, self._finish_locally)
        elif self.returns is Returns.COPIED:
            timed.ranks.agree(self._error, doing=self._doing)
            self._step.finish_in_background(self._number, self._commit_and_finish)
        else:
            self._commit(timed.ranks)
            if self.returns is Returns.DURABLE:
                self._finish()
            else:
                self._step.finish_in_background(self._number, self._finish)

    def abort(self, cause: BaseException) -> None:
        """It makes no collective. A step that has its name keeps it."""
        for save in self._pending.values():
            save.abort(cause)
        self._release()

    def _make_directory(self) -> tuple[str, bool, str | None]:
        self._directory = directory = SealedDirectory(self.path, self.timed.step)
        try:
            return self._bounded(directory.begin), os.path.lexists(self.path), None
        except OSError as error:
            return "", False, describe(error)

    def _save(self, take: Callable[[], FileContents], path: Any) -> bool:
        if not self.holds(path) or self._is_published:
            return False
        started, path = time.monotonic(), os.path.abspath(path)
        contents = take()  # Out here, what can't be pickled raises what it does without us.
        self.timed.watch.phases.plan_s += time.monotonic() - started
        if not contents.can_be_copied:
            return False
        name, timeout = os.path.relpath(path, self.folder), self.timed.config.timeout
        directory = PosixStore(os.path.dirname(path), timeout)
        if self.returns is Returns.READABLE:
            is_direct = self.timed.config.backend == "auto" and self._pace.prefers_direct(
                directory, contents.nbytes
            )
            directory = UnsyncedStore(directory.path, timeout, prefers_direct=is_direct)

        def note(status: os.stat_result, crc: int) -> None:
            self._written[name] = status, crc

        def keep_pending(save: RunningSave) -> None:
            save.hand_over(save.ranks)
            self._pending[name] = save

        contents.place = functools.partial(MemberFileSave, directory, note)
        is_async = self.returns is Returns.COPIED
        try:
            if earlier := self._pending.pop(name, None):
                earlier.commit()
            if not self._error:
                self._step.start_file(contents, PosixStore(path, timeout), keep_pending if is_async else None)
        except SaveError as error:  # Raised now, it would leave the other ranks in the trainer's barriers.
            self.fail(error)
        return True

    def _finish_writing(self, ranks: Ranks) -> None:
        def finish() -> None:
            if self._error:
                raise self._error
            for save in self._pending.values():
                save.commit()

        ranks.on_each(finish, doing=self._doing)
        self.timed.watch.phases.note_no_file()

    def _finish_locally(self) -> None:
        """The tier's own commit follows."""
        self._finish_writing(self.timed.ranks)
        self.timed.ranks.on_each(self._step.store.sync, doing=self._doing)

    def _commit_and_finish(self) -> None:
        self._commit(self.timed.ranks)
        self._finish()

    def _commit(self, ranks: Ranks) -> None:
        """After `publish`, this only brings the manifest up to date."""
        self._finish_writing(ranks)
        started, directory = time.monotonic(), self._directory
        members = ranks.gather_to_first(self._unchanged_files(ranks.rank))
        if self.returns is not Returns.READABLE:
            self._sync_own_files(ranks)

        def seal_and_publish() -> None:
            if not directory or (
                self._is_published and not os.path.isdir(self.path)
            ):  # as `_finish` will say
                return
            joined = {name: MemberFile(*row) for rows in members for name, row in rows.items()}
            # This reads what other code has written, which may take any time.
            directory.seal(joined, self.unlisted)
            if self.returns is not Returns.READABLE:
                self._bounded(directory.sync)
            if not self._is_published:
                self._bounded(directory.publish)
                _call_each(self.when_visible)

        ranks.on_each(seal_and_publish, doing=self._doing)
        self._is_published, self.folder = True, self.path
        self.timed.watch.phases.commit_s += time.monotonic() - started

    def _finish(self) -> None:
        ranks, started, directory = self.timed.ranks, time.monotonic(), self._directory
        if self.returns is Returns.READABLE:
            self._sync_own_files(ranks)
        ranks.on_each(lambda: directory and self._bounded(directory.sync), doing=self._doing)
        self.timed.watch.mark_durable()
        self.timed.watch.phases.commit_s += time.monotonic() - started
        self.timed.watch.phases.bytes += directory.other_bytes if directory else 0
        self._release()
        if directory and not os.path.isdir(self.path):
            warn_once(f"{self.path} was moved or deleted before it was durable", key="moved step")
            if not os.path.isdir(os.path.dirname(self.path)):
                self.timed.run_directory = ""  # The log would make a temporary directory again.
            return
        try:
            _call_each(self.when_durable if directory else [])
        except Exception as error:  # The step is safe, and the other ranks have gone on.
            warn(f"could not tidy up after {self.path}: {describe(error)}")

    def _unchanged_files(self, rank: int) -> dict[str, list[int]]:
        """The trainer or a callback may have rewritten a file since, or removed it."""
        rows = {}
        for name, (status, crc) in self._written.items():
            with contextlib.suppress(OSError):
                if files.version(os.stat(os.path.join(self.folder, name))) == files.version(status):
                    rows[name] = [status.st_size, crc, rank]
        return rows

    def _sync_own_files(self, ranks: Ranks) -> None:
        def sync() -> None:
            started, phases = time.monotonic(), self.timed.watch.phases
            for name in self._written:
                with contextlib.suppress(FileNotFoundError):
                    self._bounded(functools.partial(files.sync_file, os.path.join(self.folder, name)))

            if self.returns is Returns.READABLE:
                was_direct, seconds = phases.backend == "direct", time.monotonic() - started
                self._pace.note(phases.bytes, phases.write_s, seconds, was_direct=was_direct)

        ranks.on_each(sync, doing=self._doing)

    def _release(self) -> None:
        if directory := self._directory:
            with contextlib.suppress(OSError):
                self._bounded(directory.release)

    def _bounded(self, action: Callable[[], Any]) -> Any:
        return within(self.timed.config.timeout, self.path, action)


def _call_each(hooks: list[Callable[[], object]]) -> None:
    while hooks:
        hooks.pop(0)()
