"""The one save driver: it plans and starts a job's saves, whatever their framework and format."""

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import StorageMeta

from ..config import FastCkptConfig
from ..distributed.ranks import Ranks, attempt
from ..engine.node_ranks import count_ranks_on_node
from ..engine.resources import IoResources
from ..engine.snapshot import FullSnapshot, streaming_snapshot
from ..engine.write_job import WriteJob
from ..errors import FastCkptError, SaveError
from ..format.metadata import new_tag
from ..format.unpickle import gc_paused
from ..patching import switch_state
from ..stores import Store
from ..stores.base import Destination
from ..stores.peer import PEER_TARGET
from ..timing.clock import Clock, timing_now
from ..timing.reporter import reporter
from ..util.threads import is_called_from
from .deferred import DeferredFinalizer
from .files import SaveSite
from .plan import Contents, Plan, PlanContext, Planning
from .repeats import DuplicateSaves, PendingWrite
from .running import RunningSave, State

# A trainer may save a few states in turn, such as an actor and a critic.
_KEPT_PLANS = 4
_turns: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class _Prepared(NamedTuple):
    """What a rank finds out by itself at the start of a save."""

    contents: Contents
    context: PlanContext
    plan: Plan | None  # a kept one that fits
    sources: list[torch.Tensor] | None
    same_path: list[RunningSave]
    needs_tag: bool  # because the directory holds, or may get, another save's files


def is_inside_a_save() -> bool:
    """Whether a signal handler has interrupted a save. A `state_dict()` that saves by itself has not."""
    waits = (
        Checkpointer._begin,
        RunningSave.poll,
        RunningSave.advance,
        RunningSave.commit,
        RunningSave.abort,
    )
    return is_called_from(*waits, DeferredFinalizer.advance) and not is_called_from(Checkpointer._prepare)


def is_part_of_a_save() -> bool:
    """Whether an adapter's save makes the current call. A signal handler's save is one of its own."""
    return timing_now() is not None and not is_inside_a_save()


def turn_at(store: Store, ranks: Ranks) -> contextlib.AbstractContextManager[Any]:
    """Make threads that save to one path take turns. Several ranks can't, as their orders might differ."""
    if ranks.size > 1:
        return contextlib.nullcontext()
    return _turns.setdefault(store.path, threading.RLock())


class Checkpointer:
    """Holds the plans, the threads and blocks, the saves in flight and the clock.

    Every method but `reserve` and `release` is collective.
    """

    # All checkpointers of this process, so that a new save can finish a pending one to the same directory.
    _in_process: ClassVar[weakref.WeakSet["Checkpointer"]] = weakref.WeakSet()

    def __init__(
        self, config: FastCkptConfig, clock: Clock | None = None, resources: IoResources | None = None
    ) -> None:
        self.config, self.clock = config, clock or Clock(config)
        self.resources = resources or IoResources(config)
        self.plans: list[Plan] = []  # the last one used comes first
        self.in_flight: list[RunningSave] = []  # in the order of their start, the same on every rank
        self.is_asked_for = False  # by a caller that names one of our classes, also under the switch
        self.overlaps_saves = False  # whether an async save takes more memory rather than wait for another
        self._writing = weakref.WeakSet[WriteJob]()
        self._in_process.add(self)

    def reserve(self, nbytes: int, *, pinned: bool) -> None:
        """Get the memory for an async save of about this size ready in the background."""
        if self.config.backend != "stock":
            self.resources.reserve(nbytes + nbytes // 64, pinned=pinned)

    def release(self) -> None:
        self.resources.release()

    def close(self, abort: bool = False) -> None:
        """Finish the saves in flight, or with `abort` cancel them. Then drop plan and memory."""
        for save in list(self.in_flight):
            if abort:
                save.abort()
            else:
                save.commit()
        self.plans = []
        self.resources.abandon()

    def start(
        self,
        take: Callable[[], Contents],
        store: Store,
        ranks: Ranks,
        asynchronous: bool,
        *,
        copies: Sequence[Destination] = (),
        repeats: DuplicateSaves | None = None,
        storage_meta: StorageMeta | None = None,
        after_commit: Callable[[], object] | None = None,
        hand_out: Callable[[RunningSave], Any] = lambda save: save,
    ) -> Any:
        """Return `hand_out(save)`, once a sync save is committed or an async one has copied the tensors.

        `store` has the checkpoint's path, and `copies` get this rank's files too. A save without copies may
        have `repeats`, and then shares the data files of an earlier save that had the same bytes.
        If this raises, whatever the cause, the save is committed or undone.
        """
        if is_inside_a_save():
            self._make_way(store, ranks)
        timed, may_lack_files = timing_now(), switch_state.is_unasked() and not self.is_asked_for
        site = SaveSite(store, ranks.rank, may_lack_files, storage_meta)
        save = RunningSave(store, ranks, self.config.timeout, timed, self._forget)
        save.after_commit = after_commit
        try:
            if timed:
                timed.on_failure.append(save.abort_unless_owned)
            with turn_at(store, ranks):
                self._begin(save, take, site, asynchronous, copies, repeats)
                if not asynchronous:
                    save.commit()
            return hand_out(save)
        except BaseException as error:
            save.abort(error)
            if not isinstance(error, FastCkptError):  # An interrupt may have left a lock taken.
                self.resources.abandon()
            raise

    def _begin(
        self,
        save: RunningSave,
        take: Callable[[], Contents],
        site: SaveSite,
        asynchronous: bool,
        copies: Sequence[Destination],
        repeats: DuplicateSaves | None,
    ) -> None:
        started, ranks, phases, doing = time.monotonic(), save.ranks, save.phases, f"saving {save.store.path}"
        prepared, error = attempt(functools.partial(self._prepare, take, save, site))
        # A rank that saves alone can't poll a save of all ranks.
        failures = (other.ranks.size == ranks.size and other.local_error for other in self.in_flight)
        failed = max((number for number, failure in enumerate(failures, 1) if failure), default=0)
        number = prepared.plan.number if prepared and prepared.plan else 0
        needs_tag = bool(prepared and prepared.needs_tag)
        tag, failed, highest, negated_lowest, any_needs_tag = ranks.agree(
            error, new_tag(), failed, number, -number, needs_tag, doing=doing, timeout=self.config.timeout
        )
        if failed:
            self.in_flight[failed - 1].advance(blocking=True)
        assert prepared
        waited_s = self._finish_first(prepared.same_path)
        save.number = tag
        self.in_flight.append(save)

        plan, sources = prepared.plan, prepared.sources
        if not plan or highest != -negated_lowest:
            del self.plans[_KEPT_PLANS - 1 :]
            count_ranks_on_node(ranks, doing=doing)
            with gc_paused():
                plan, sources = prepared.contents.make_plan(
                    Planning(prepared.context, self.resources, ranks, doing)
                )
            plan.number = tag
        assert sources is not None
        self.plans = [plan, *(other for other in self.plans if other is not plan)]
        phases.backend, phases.wait_s = prepared.context.target.backend, phases.wait_s + waited_s
        phases.plan_s += time.monotonic() - started - waited_s

        save.files.assign_names(plan, tag if any_needs_tag else None)
        write = PendingWrite(plan.layout, sources, save.files, plan.context.target, asynchronous)
        links, comparing_since = None, time.monotonic()
        if repeats:
            links, were_given_up = repeats.link(write, ranks)
            phases.stage_s += time.monotonic() - comparing_since
            if were_given_up:  # Their removal must never hit a file that is written instead.
                save.files.assign_names(plan, tag ^ 1)
        save.start(*attempt(lambda: [links] if links else self._write_jobs(write, copies, repeats)))
        if asynchronous:
            save.wait_until_tensors_are_free()
        save.stage()
        if asynchronous and not self.config.keep_staging:
            self.release()

    def _prepare(self, take: Callable[[], Contents], save: RunningSave, site: SaveSite) -> _Prepared:
        contents = take()
        files, ranks = contents.files(site), save.ranks
        target = self.resources.target(files.directory)
        context = PlanContext(target, ranks.rank, ranks.size, contents.grouping)
        # Another thread's save with other ranks is a rival, like another job's.
        others = self._saving_to(save.store)
        same = [other for other in others if other.has_owner or other.thread is save.thread]
        needs_tag = not save.claim(files, is_busy=bool(same))
        for plan in self.plans:
            if plan.context == context and (sources := contents.sources(plan)) is not None:
                return _Prepared(contents, context, plan, sources, same, needs_tag)
        return _Prepared(contents, context, None, None, same, needs_tag)

    def _saving_to(self, store: Store) -> list[RunningSave]:
        running = [save for owner in list(self._in_process) for save in list(owner.in_flight)]
        identity = store.identity() if running else None
        return [save for save in running if save.store.identity() == identity]

    def _make_way(self, store: Store, ranks: Ranks) -> None:
        """Prepare for a signal handler's save. The interrupted one can't move until the handler returns."""
        if ranks.size > 1:
            raise SaveError(
                f"{store.path} is not saved: a signal handler has interrupted another save, so the ranks "
                "can't meet. Let the handler set a flag, and save after the step"
            )
        for save in self._saving_to(store):
            save.abort(SaveError(f"saving {store.path} gave way to a signal handler's save to that path"))
        self.resources.release()

    def _finish_first(self, saves: list[RunningSave]) -> float:
        """Commit them now, or they would remove the next save's files. Return the seconds that it took."""
        started = time.monotonic()
        for save in saves:
            for queued in (list(owner.in_flight) for owner in list(self._in_process)):
                for earlier in queued[: queued.index(save) + 1] if save in queued else ():
                    if earlier.state is not State.UNDONE:
                        earlier.commit()
        return time.monotonic() - started if saves else 0.0

    def _write_jobs(
        self, save: PendingWrite, copies: Sequence[Destination], repeats: DuplicateSaves | None
    ) -> list[WriteJob]:
        resources, store, target, names = self.resources, save.files.directory, save.target, save.files.names
        snapshot = (
            FullSnapshot(resources, save.layout, save.sources, target, self._slots_in_use())
            if save.asynchronous
            else streaming_snapshot(resources, save.layout, save.sources, target)
        )
        job = WriteJob(resources, snapshot, store, target, names)
        job.timeout, reporter.effective_settings = store.timeout or job.timeout, job.settings
        self._writing.add(job)
        jobs = [job, *(WriteJob(resources, snapshot, copy, PEER_TARGET, names) for copy in copies)]
        return jobs + (repeats.remember(save, job) if repeats else [])

    def _slots_in_use(self) -> list[range]:
        snapshots = [
            job.snapshot for job in self._writing if self.overlaps_saves and not (job.done or job.error)
        ]
        return [snapshot.slot_numbers for snapshot in snapshots if isinstance(snapshot, FullSnapshot)]

    def _forget(self, save: RunningSave) -> None:
        with contextlib.suppress(ValueError):
            self.in_flight.remove(save)
