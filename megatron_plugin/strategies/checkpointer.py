"""One job's saving, whatever its framework."""

import functools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import torch

from ..config import FastCkptConfig
from ..engine.resources import IoResources
from ..engine.snapshot import FullSnapshot, streaming_snapshot
from ..engine.write_job import WriteJob
from ..format.metadata import new_tag
from ..format.unpickle import gc_paused
from ..ranks import Ranks, attempt
from ..stores import Store
from ..stores.base import Destination
from ..stores.peer import PEER_TARGET
from ..timing.clock import Clock, timing_now
from ..timing.reporter import reporter
from ..timing.stopwatch import Phases
from .plan import Contents, Plan, PlanContext, Planning
from .repeats import Outgoing, Repeats
from .running import RunningSave

# A trainer may save a few states in turn, such as an actor and a critic.
_KEPT_PLANS = 4


class _Prepared(NamedTuple):
    """What a rank finds out by itself at the start of a save."""

    contents: Contents
    context: PlanContext
    plan: Plan | None  # a kept one that fits
    sources: list[torch.Tensor] | None
    same_directory: list[RunningSave]


class Checkpointer:
    """Holds the plans, the threads and blocks, the saves in flight and the clock.

    Every method but `reserve` and `release` is collective.
    """

    # Two in one process are no rival jobs: a save finishes the other's save of its directory first.
    _in_process: ClassVar[weakref.WeakSet["Checkpointer"]] = weakref.WeakSet()

    def __init__(
        self, config: FastCkptConfig, clock: Clock | None = None, resources: IoResources | None = None
    ) -> None:
        self.config, self.clock = config, clock or Clock(config)
        self.resources = resources or IoResources(config)
        self.plans: list[Plan] = []  # the last one used comes first
        self.in_flight: list[RunningSave] = []  # in the order of their start, the same on every rank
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
            save.abort() if abort else save()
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
        repeats: Repeats | None = None,
    ) -> RunningSave:
        """Returns once the caller's tensors are no longer needed. `copies` get this rank's files too.

        Instead of `copies`, it may have `repeats`: saves whose data files it shares if they are the same.
        """
        started, timed, doing = time.monotonic(), timing_now(), f"saving {store.path}"
        prepared, error = attempt(functools.partial(self._prepare, take, store, ranks))
        failed = max((n for n, save in enumerate(self.in_flight, 1) if save.local_error), default=0)
        number = prepared.plan.number if prepared and prepared.plan else 0
        tag, failed, highest, negated_lowest = ranks.agree(
            error, new_tag(), failed, number, -number, doing=doing, timeout=self.config.timeout
        )
        if failed:
            self.in_flight[failed - 1].poll(blocking=True)
        assert prepared
        waited_s = self._finish_first(prepared.same_directory)

        plan, sources = prepared.plan, prepared.sources
        if not plan or highest != -negated_lowest:
            del self.plans[_KEPT_PLANS - 1 :]
            with gc_paused():
                plan, sources = prepared.contents.make_plan(
                    Planning(prepared.context, self.resources, ranks, doing)
                )
            plan.number = tag
        assert sources is not None
        self.plans = [plan, *(other for other in self.plans if other is not plan)]
        phases = timed.watch.phases if timed else Phases()
        phases.backend, phases.wait_s = prepared.context.target.backend, phases.wait_s + waited_s
        phases.plan_s = time.monotonic() - started - waited_s

        outgoing = Outgoing(plan.layout, sources, store, plan.context.target, ranks.rank, tag, asynchronous)
        # Under another tag, so that removing links that were given up can never hit a written file.
        linked, comparing_since = outgoing._replace(tag=tag ^ 1), time.monotonic()
        links = repeats.link(linked, ranks) if repeats else None
        outgoing = linked if links else outgoing

        save = RunningSave(store, plan, outgoing.tag, ranks, self.config.timeout, timed, self._forget)
        save.compared_s = time.monotonic() - comparing_since if repeats else 0.0
        self.in_flight.append(save)
        save.start(*attempt(lambda: [links] if links else self._write_jobs(outgoing, copies, repeats)))
        if asynchronous:
            save.wait_until_tensors_are_free()
        save.stage(prepared.contents.companions(), outgoing.names)
        if not asynchronous:
            save.poll(blocking=True)
        elif not self.config.keep_staging:
            self.release()
        return save

    def _prepare(self, take: Callable[[], Contents], store: Store, ranks: Ranks) -> _Prepared:
        contents = take()
        context = PlanContext(self.resources.target(store), ranks.rank, ranks.size, contents.grouping)
        running = [save for owner in self._in_process for save in owner.in_flight]
        identity = store.identity() if running else None
        same = [save for save in running if save.store.identity() == identity]
        for plan in self.plans:
            if plan.context == context and (sources := contents.sources(plan)) is not None:
                return _Prepared(contents, context, plan, sources, same)
        return _Prepared(contents, context, None, None, same)

    def _finish_first(self, saves: list[RunningSave]) -> float:
        """Their commit would remove the next save's files as leftovers. Returns the seconds that it took."""
        started = time.monotonic()
        for save in saves:
            queued = next(owner.in_flight for owner in self._in_process if save in owner.in_flight)
            while not save.committed:
                queued[0]()
        return time.monotonic() - started if saves else 0.0

    def _write_jobs(
        self, save: Outgoing, copies: Sequence[Destination], repeats: Repeats | None
    ) -> list[WriteJob]:
        resources, store, target, names = self.resources, save.store, save.target, save.names
        snapshot = (
            FullSnapshot(resources, save.layout, save.sources, target)
            if save.asynchronous
            else streaming_snapshot(resources, save.layout, save.sources, target)
        )
        job = WriteJob(resources, snapshot, store, target, names)
        job.timeout, reporter.effective_settings = store.timeout or job.timeout, job.settings
        jobs = [job, *(WriteJob(resources, snapshot, copy, PEER_TARGET, names) for copy in copies)]
        return jobs + (repeats.remember(save, job) if repeats else [])

    def _forget(self, save: RunningSave) -> None:
        self.in_flight.remove(save)
