"""One job's saving and loading of Megatron's sharded state."""

import functools
import os
import time
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch

from ..config import FastCkptConfig
from ..engine.resources import IoResources
from ..engine.snapshot import FullSnapshot, streaming_snapshot
from ..engine.write_job import WriteJob
from ..format.metadata import METADATA, data_file_name, new_tag
from ..format.names import COMMON_FILE, FORMAT_FILE, INTEGRITY_FILE
from ..format.unpickle import gc_paused
from ..paths import Location
from ..ranks import Ranks, attempt
from ..rebind import Overlay
from ..stores import Store
from ..stores.base import Commit
from ..timing.clock import Clock
from ..timing.reporter import reporter
from . import compat
from .contents import Contents, of_split_state, of_whole_state
from .load import FastLoadStrategy, load_checked, load_common_state
from .plan import Plan, PlanContext, make_plan
from .queue import SaveQueue, StartedRequest
from .running import RunningSave
from .serving import served_store


class _Prepared(NamedTuple):
    """What a rank finds out by itself at the start of a save."""

    contents: Contents
    context: PlanContext
    sources: list[torch.Tensor] | None  # None unless the kept plan fits
    same_directory: list[RunningSave]


class Checkpointer:
    """Holds the plan, the threads and blocks, the saves in flight and the clock.

    Every method but `reserve` and `release` is collective.
    """

    # Two in one process are no rival jobs: a save finishes the other's save of its directory first.
    _in_process: ClassVar[weakref.WeakSet["Checkpointer"]] = weakref.WeakSet()

    def __init__(self, config: FastCkptConfig, clock: Clock | None = None) -> None:
        self.config, self.clock = config, clock or Clock(config)
        self.resources = IoResources(config)
        self.queue = SaveQueue()
        self.plan: Plan | None = None
        self.in_flight: list[RunningSave] = []  # in the order of their start, the same on every rank
        self.bytes_read = 0
        self.last_loaded: str | None = None
        self._in_process.add(self)

    def save(self, state: dict[str, Any], directory: Location, strategy: Any = None, **options: Any) -> Any:
        """Stands in for `dist_checkpointing.save`. `strategy` only tells whether to write in parallel.

        Unlike that, it skips validation and distribution while the plan holds, and commits the common
        state atomically with the shards.
        """
        if not (store := served_store(directory, self.config)):
            return compat.stock_save(state, directory, strategy, **options)
        ranks, asynchronous = Ranks(options.get("process_group")), bool(options.get("async_sharded_save"))
        take = functools.partial(of_whole_state, state, strategy, options, ranks)
        save = self._start(take, store, ranks, asynchronous)
        if options.get("verify_integrity"):
            save.after_commit = functools.partial(compat.write_integrity_manifest, store.path)
        return StartedRequest.of(save) if asynchronous else save()

    def save_shards(self, state: dict[str, Any], store: Store, *, asynchronous: bool) -> Any:
        """A strategy's part of `dist_checkpointing.save`."""
        ranks = Ranks()
        save = self._start(functools.partial(of_split_state, state, store, ranks), store, ranks, asynchronous)
        return StartedRequest.of(save) if asynchronous else save()

    def load(self, state: dict[str, Any], directory: Location, strategy: Any = None, **options: Any) -> Any:
        """Stands in for `dist_checkpointing.load`. `strategy` only tells whether to read in parallel."""
        ours = getattr(strategy, "base_strategy", strategy)
        if not isinstance(ours, FastLoadStrategy):
            ours = self.load_strategy(stream_ckpt_dequant=getattr(ours, "stream_ckpt_dequant", False))
        if hasattr(strategy, "base_strategy"):
            strategy.base_strategy = ours
        else:
            strategy = ours
        before = ours.nbytes
        loaded = load_checked(state, directory, strategy, **options)
        self.bytes_read, self.last_loaded = self.bytes_read + ours.nbytes - before, os.fspath(directory)
        return loaded

    def load_strategy(self, **stock_options: Any) -> FastLoadStrategy:
        """Stands in for the constructor of stock's."""
        strategy = FastLoadStrategy(self.config, collective=True)
        strategy.stream_ckpt_dequant = stock_options.get("stream_ckpt_dequant", False)
        return strategy

    def as_dist_checkpointing(self) -> Any:
        """Megatron's module, with this object's functions in it."""
        return Overlay(
            compat.dist_checkpointing,
            save=self.save,
            load=self.load,
            load_common_state_dict=lambda directory, **options: load_common_state(directory, self.config),
        )

    def poll(self, *, blocking: bool = False) -> None:
        """Commit the queued saves that are written, or with `blocking` all."""
        self.queue.maybe_finalize_async_calls(blocking)

    def reserve(self, nbytes: int, *, pinned: bool) -> None:
        """Get the memory for an async save of about this size ready in the background."""
        if self.config.backend != "stock":
            self.resources.reserve(nbytes + nbytes // 64, pinned=pinned)

    def release(self) -> None:
        self.resources.release()

    def close(self, abort: bool = False) -> None:
        """Finish the saves in flight, or with `abort` cancel them. Then drop plan and memory."""
        self.queue.close(abort)
        for save in list(self.in_flight):  # those that are in a stock queue, or in none
            save.abort() if abort else save()
        self.plan = None
        self.resources.abandon()

    def _start(
        self, take: Callable[[], Contents], store: Store, ranks: Ranks, asynchronous: bool
    ) -> RunningSave:
        """Returns once the caller's tensors are no longer needed."""
        started, phases, doing = time.monotonic(), self.clock.phases, f"saving {store.path}"
        prepared, error = attempt(functools.partial(self._prepare, take, store, ranks))
        failed = max((n for n, save in enumerate(self.in_flight, 1) if save.local_error), default=0)
        fits = prepared and prepared.sources is not None
        miss, tag, failed = ranks.agree(
            error, not fits, new_tag(), failed, doing=doing, timeout=self.config.timeout
        )
        if failed:
            self.in_flight[failed - 1].poll(blocking=True)
        assert prepared
        waited_s = self._finish_first(prepared.same_directory)

        plan, sources = self.plan, prepared.sources
        if miss:
            self.plan = plan = None
            with gc_paused():
                self.plan, sources = make_plan(
                    prepared.contents, prepared.context, self.resources, ranks, doing
                )
            plan = self.plan
        assert plan and sources is not None
        phases.backend, phases.wait_s = prepared.context.target.backend, phases.wait_s + waited_s
        phases.plan_s = time.monotonic() - started - waited_s

        save = RunningSave(store, ranks, self.config.timeout, phases, self._forget)
        self.in_flight.append(save)
        names = [data_file_name(ranks.rank, file, tag) for file in range(len(plan.layout.file_sizes))]
        save.start(*attempt(functools.partial(self._write_job, plan, sources, store, names, asynchronous)))
        if asynchronous:
            save.wait_until_tensors_are_free()
        save.stage(functools.partial(_commit_of, plan, tag, prepared.contents.common_file, store, names))
        if not asynchronous:
            save.poll(blocking=True)
        elif not self.config.keep_staging:
            self.release()
        return save

    def _prepare(self, take: Callable[[], Contents], store: Store, ranks: Ranks) -> _Prepared:
        contents = take()
        group = contents.wrapper and contents.wrapper.parallelization_group
        context = PlanContext(self.resources.target(store), ranks.rank, ranks.size, group)
        running = [save for owner in self._in_process for save in owner.in_flight]
        identity = store.identity() if running else None
        same = [save for save in running if save.store.identity() == identity]
        sources = self.plan.sources(contents.shards, context) if self.plan else None
        return _Prepared(contents, context, sources, same)

    def _finish_first(self, saves: list[RunningSave]) -> float:
        """Their commit would remove the next save's files as leftovers. Returns the seconds that it took."""
        started = time.monotonic()
        for save in saves:
            queued = next(owner.in_flight for owner in self._in_process if save in owner.in_flight)
            while not save.committed:
                queued[0]()
        return time.monotonic() - started if saves else 0.0

    def _write_job(
        self, plan: Plan, sources: list[torch.Tensor], store: Store, names: list[str], asynchronous: bool
    ) -> WriteJob:
        resources, target = self.resources, plan.context.target
        snapshot = (
            FullSnapshot(resources, plan.layout, sources)
            if asynchronous
            else streaming_snapshot(resources, plan.layout, sources, resources.workers(target.storage))
        )
        job = WriteJob(resources, snapshot, store, target, names)
        reporter.effective_settings = job.settings
        return job

    def _forget(self, save: RunningSave) -> None:
        self.in_flight.remove(save)


def _commit_of(plan: Plan, tag: int, common_file: bytes | None, store: Store, own_files: list[str]) -> Commit:
    assert plan.metadata
    contents = {
        FORMAT_FILE: compat.format_file_content(),
        INTEGRITY_FILE: None,
        COMMON_FILE: common_file,
        METADATA: plan.metadata.content(tag),
    }
    return store.commit(contents, plan.data_files(tag), own_files)
