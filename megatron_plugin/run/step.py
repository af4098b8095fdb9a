"""One step's checkpoint while it is being saved, by any number of calls."""

import functools
import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from ..dcp.contents import DcpContents
from ..distributed.background_ranks import BackgroundRanks
from ..distributed.ranks import Ranks
from ..errors import SaveError
from ..local.save import LocalSave
from ..saving import background
from ..saving.checkpointer import Checkpointer
from ..saving.deferred import DeferredFinalizer, Task
from ..saving.plan import Contents
from ..saving.repeats import DuplicateSaves
from ..saving.running import RunningSave
from ..stores import Store, store_at, why_unserved
from ..timing.timed_save import TimedSave
from ..torchfiles.contents import save_alone
from ..torchfiles.torch_file import TorchFileContents
from .directory import RunDirectory


class Step:
    """`TrainerRun.step` makes it. Its saves go to shared storage, or to the local tier if it `is_local`."""

    def __init__(
        self, timed: TimedSave, checkpointer: Checkpointer, directory: RunDirectory, local: LocalSave | None
    ) -> None:
        self.timed, self.directory, self.given_path = timed, directory, timed.path
        self.committed = background.SaveFuture(timed)  # only for a step that ends in the background
        self.holds_only_weights = False  # so that training can't resume from it
        self._checkpointer, self._local = checkpointer, local
        self._pending: list[RunningSave] = []
        self._own_files: list[RunningSave] = []
        self._theirs: Future[Any] | None = None
        self._rest: tuple[int, Callable[[], object]] | None = None
        self.has_ended = False  # whether its block has
        if local:
            timed.local_copies, timed.path = local.copies, local.store.path
            timed.commits.append(self._commit_locally)
        elif timed.ranks.is_first and not directory.has_trackers:
            # Where there are trackers, this happens as the trainer moves them.
            timed.last_steps.append(self._note_saved)

    @property
    def is_local(self) -> bool:
        return self._local is not None

    @property
    def path(self) -> str:
        return self.timed.path

    @property
    def store(self) -> Store:
        if not (
            store := self._local.store if self._local else store_at(self.path, self.timed.config.timeout)
        ):
            raise SaveError(why_unserved(self.path))
        return store

    def save_state(self, state: dict[str, Any], name: str = "", *, asynchronous: bool = False) -> None:
        """Save as `dcp.save` does, into the step's directory or its subdirectory `name`.

        After an async save, the step is committed by a background thread, which `committed` waits for.
        """
        take = functools.partial(DcpContents, state, None, is_first=self.timed.ranks.is_first)
        self.save_contents(take, name, asynchronous=asynchronous)

    def save_contents(self, take: Callable[[], Contents], name: str = "", *, asynchronous: bool) -> None:
        """Like `save_state`, for any kind of contents."""
        # The saves of one step are in flight together, so each needs staging memory of its own.
        (self._local.writer if self._local else self._checkpointer).overlaps_saves = True
        hand_out: Callable[[RunningSave], object] = self._pending.append if asynchronous else id
        self.start(take, name, asynchronous=asynchronous, hand_out=hand_out)

    def start(self, take: Callable[[], Contents], name: str = "", *, asynchronous: bool, **more: Any) -> Any:
        """`Checkpointer.start` on this step's tier."""
        if self._local:
            return self._local.start(take, name, asynchronous, **more)
        store = self.store.child(name) if name else self.store
        return self._checkpointer.start(take, store, self.timed.ranks, asynchronous, **more)

    def save_file(self, value: object, repeats: DuplicateSaves | None = None, *, asynchronous: bool) -> bool:
        """Save as `torch.save` does, for a step that is one file. Only the rank that writes it calls this.

        An async save needs `commit_in_background`. It returns False if only torch can save these tensors.
        """
        started, contents = time.monotonic(), TorchFileContents(value)
        self.timed.watch.phases.plan_s += time.monotonic() - started
        if contents.can_be_copied and asynchronous:
            self.start_file(contents, self.store, self._own_files.append)
        elif contents.can_be_copied:
            save_alone(self._checkpointer, lambda: contents, self.store, repeats)
        return contents.can_be_copied

    def commit_in_background(self) -> None:
        """All ranks call it before one of them calls `save_file` for an async save."""
        doing = f"saving {self.path}"
        (number,) = self.timed.ranks.agree(None, secrets.randbits(32), doing=doing)

        def commit_own() -> None:
            for save in self._own_files:
                save.commit()

        self.timed.watch.asynchronous = True
        self.finish_in_background(number, lambda: self.timed.ranks.on_each(commit_own, doing=doing))

    def start_file(
        self, contents: Contents, store: Store, hand_out: Callable[[RunningSave], object] | None
    ) -> None:
        """Save one file on this rank alone. With `hand_out`, which must commit it, this only copies."""
        self._checkpointer.overlaps_saves = True
        alone, is_async = Ranks(alone=True), hand_out is not None
        self._checkpointer.start(lambda: contents, store, alone, is_async, hand_out=hand_out or id)

    def finish_in_background(self, number: int, finish: Callable[[], object]) -> None:
        """A background thread calls `finish` once the block has ended. All ranks have the same `number`."""
        self._rest = number, finish

    def finish_with(self, request: Any) -> None:
        """The step is committed when the trainer's queue finalizes this async request."""
        self.timed.conclude_with(request)
        save = next((each for each in request.finalize_fns if isinstance(each, RunningSave)), None)
        if self.is_local and save:
            self.timed.final = [
                DeferredFinalizer(functools.partial(self._take_local_commit, save.number), self.timed)
            ]
        elif not (self.is_local or self.directory.has_trackers):
            self.timed.final = [DeferredFinalizer(self._take_note, self.timed)]

    def finish_after(self, theirs: Future[Any]) -> None:
        """The step is committed in the background, once the trainer's own async save has ended."""
        self._theirs = theirs

    def end(self) -> bool:
        """As its block ends. Returns whether a background thread has taken it over."""
        if self._pending:
            background.commit(self._pending, self.timed, self.committed)
        elif self._theirs:
            background.follow(self._theirs, self.timed, self.committed)
        elif self._rest:
            for save in self._own_files:
                save.hand_over(save.ranks)
            background.carry_on(self._rest[1], self._rest[0], self.timed, self.committed)
        return bool(self._pending or self._theirs or self._rest)

    def _commit_locally(self, ranks: Ranks | None = None) -> None:
        assert self._local
        self._local.commit(ranks or self.timed.ranks)

    def _take_local_commit(self, number: int) -> list[Task]:
        """Move the local step's manifest and its copies from the training thread to the background."""
        timed = self.timed
        timed.commits.remove(self._commit_locally)
        ranks = BackgroundRanks(timed.ranks, f"local/{number}", timed.config.timeout)

        def commit() -> None:
            started = time.monotonic()
            self._commit_locally(ranks)
            timed.watch.phases.commit_s += time.monotonic() - started
            timed.watch.mark_durable()

        return [commit]

    def _note_saved(self) -> None:
        self.directory.note_saved(self.timed.path, self.holds_only_weights)

    def _take_note(self) -> list[Task]:
        """Move the entry in the lineage from the training thread to the background."""
        self.timed.watch.mark_durable()
        if not self.timed.ranks.is_first:
            return []
        self.timed.last_steps.remove(self._note_saved)
        return [self._note_saved]
