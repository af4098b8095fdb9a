"""`FastSaveStrategy`: Megatron's `torch_dist` format through our pipeline."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

from .. import ranks
from ..config import FastCkptConfig
from ..engine.resources import IoResources
from ..engine.write_job import WriteJob
from ..format import tensors
from ..format.metadata import METADATA, data_file_name, new_tag
from ..format.unpickle import gc_paused
from ..notices import warn_once
from ..runs.checkup import COMMON_FILE, FORMAT_FILE
from ..stores.commit import Commit
from ..stores.filesystems import is_url
from ..timing.reporter import reporter
from ..timing.stopwatch import Phases
from . import compat, validation
from .compat import Request, mapping
from .plan import Plan, make_plan
from .queue import SaveQueue
from .running import RunningSave, in_flight
from .shards import Shards, split

Directory = str | os.PathLike[str]
# Splits the state into its shards, the files that are committed with them, and the common state.
_Preparation = Callable[[], tuple[Shards, dict[str, bytes | None], Any]]


class FastSaveStrategy(compat.StockSaveStrategy):
    """A drop-in for `TorchDistSaveShardedStrategy`, alone or inside the fully parallel wrapper.

    Keep one for the whole run: it holds the plan, the threads and the blocks, and notices by itself when
    the state's structure changes. A failed save raises `SaveError` on every rank and commits nothing.
    """

    def __init__(self, config: FastCkptConfig | None = None) -> None:
        # Megatron silently replaces a strategy that is not a subclass of its own.
        super().__init__("torch_dist", 1)
        self.config = config or FastCkptConfig()
        self._queue = SaveQueue()
        self._resources = IoResources(self.config)
        self._plan: Plan | None = None

    def save(self, sharded_state_dict: dict[str, Any], checkpoint_dir: Directory) -> None:
        if not self._writes(checkpoint_dir):
            return super().save(sharded_state_dict, checkpoint_dir)
        self._start(
            _preprocessed(sharded_state_dict, checkpoint_dir), checkpoint_dir, Phases(), snapshot=False
        )()

    def async_save(
        self, sharded_state_dict: dict[str, Any], checkpoint_dir: Directory, *args: Any, **kwargs: Any
    ) -> Any:
        """Returns a request for Megatron's, NVRx's or our queue, once the state may change again."""
        if not self._writes(checkpoint_dir):
            return super().async_save(sharded_state_dict, checkpoint_dir, *args, **kwargs)
        prepare = _preprocessed(sharded_state_dict, checkpoint_dir)
        return _request(self._start(prepare, checkpoint_dir, Phases(), snapshot=True))

    def prepare(self, sharded_state_dict: dict[str, Any]) -> None:
        """Get the memory for an async save of this state ready in the background. Not collective."""
        mine = [s.data for s in split(sharded_state_dict)[0].tensors if mapping.is_main_replica(s.replica_id)]
        nbytes = sum(tensor.numel() * tensor.dtype.itemsize + 1024 for tensor in mine)
        self._reserve(nbytes, pinned=not all(tensor.is_cpu for tensor in mine))

    def release(self) -> None:
        """Give back the staging memory. A save in flight keeps its part until it is written."""
        self._resources.release()

    def close(self, abort: bool = False) -> None:
        """Finish the saves in flight (collective), or with `abort` cancel them. Then drop plan and memory."""
        self._queue.close(abort)
        for save in list(in_flight):  # those that are in a stock queue, or in none
            if save.owner is self._resources:
                save.abort() if abort else save()
        self._plan = None
        self._resources.abandon()

    def _writes(self, directory: Directory) -> bool:
        """Whether our writer serves this directory, rather than Megatron's."""
        if is_url(directory):
            warn_once(f"{directory} is a URL; Megatron's own writer saves it", key="url")
            return False
        return self.config.backend != "stock"

    def _save_whole(
        self, state: dict[str, Any], directory: Directory, given: Any, phases: Phases, **options: Any
    ) -> Any:
        """Stands in for `dist_checkpointing.save(state, directory, given, **options)`.

        Unlike it, this skips validation and distribution while the plan holds, and commits the common
        state atomically with the shards. `given` only tells whether to write in parallel.
        """
        if not self._writes(directory):
            return compat.dist_checkpointing.save(state, directory, given, **options)

        def prepare() -> tuple[Shards, dict[str, bytes | None], Any]:
            shards, common = split(state)
            if options.get("content_metadata") is not None:
                common["content_metadata"] = options["content_metadata"]
            if "content_metadata" in common:
                common["content_metadata"] = compat.clean_content_metadata(common["content_metadata"])
            if compat.COMMON_STATE_IS_IN_DCP:
                shards.objects.append(compat.common_state_object(common, ranks.rank()))
                return shards, {COMMON_FILE: None}, common
            return shards, {COMMON_FILE: tensors.serialize(common) if ranks.rank() == 0 else None}, common

        def validate(shards: list[Any], common: Any) -> None:
            preprocess = options.get("preprocess_common_before_consistancy_check")
            validation.validate(shards, preprocess(common) if preprocess else common)

        save = self._start(
            prepare,
            directory,
            phases,
            snapshot=options.get("async_sharded_save", False),
            validate=validate if options.get("validate_access_integrity", True) else None,
            wrapper=given if isinstance(given, compat.FullyParallelSaveStrategyWrapper) else None,
        )
        if options.get("verify_integrity"):
            save.after_commit = lambda: compat.write_integrity_manifest(save.directory)
        return _request(save) if options.get("async_sharded_save") else save()

    def _reserve(self, nbytes: int, *, pinned: bool) -> None:
        if self.config.backend != "stock":
            self._resources.reserve(nbytes + nbytes // 64, pinned=pinned)

    def _start(
        self,
        prepare: _Preparation,
        checkpoint_dir: Directory,
        phases: Phases,
        *,
        snapshot: bool,
        validate: Callable[[list[Any], Any], None] | None = None,
        wrapper: Any = None,
    ) -> RunningSave:
        started, directory = time.monotonic(), os.path.abspath(checkpoint_dir)
        doing = f"saving {directory}"
        # Its commit would remove this save's files as leftovers.
        while any(os.path.realpath(save.directory) == os.path.realpath(directory) for save in in_flight):
            in_flight[0]()
            phases.wait_s += time.monotonic() - started
            started = time.monotonic()

        def look() -> tuple[Any, ...]:
            shards, companions, common = prepare()
            target = self._resources.target(directory)
            context = (target, ranks.world_size(), wrapper and wrapper.parallelization_group)
            return (
                shards,
                companions,
                common,
                target,
                context,
                self._plan and self._plan.sources(shards, context),
            )

        seen, error = ranks.attempt(look)
        failed_earlier = max((n for n, save in enumerate(in_flight, 1) if save.local_error), default=0)
        miss, tag, failed_earlier = ranks.agree(
            error,
            not seen or seen[-1] is None,
            new_tag(),
            failed_earlier,
            doing=doing,
            timeout=self.config.timeout,
        )
        if failed_earlier:
            in_flight[failed_earlier - 1].poll(blocking=True)
        assert seen
        shards, companions, common, target, context, sources = seen
        if miss:
            self._plan = None
            check = (lambda listed: validate(listed, common)) if validate else None
            with gc_paused():
                self._plan, sources = make_plan(
                    shards, context, self._resources, target, validate=check, wrapper=wrapper, doing=doing
                )
        assert self._plan
        layout, image = self._plan.layout, self._plan.metadata
        phases.backend, phases.plan_s = target.backend, time.monotonic() - started

        def make_job() -> WriteJob:
            names = (data_file_name(ranks.rank(), file, tag) for file in range(len(layout.file_sizes)))
            paths = [os.path.join(directory, name) for name in names]
            job = WriteJob(self._resources, target, layout, sources, paths, snapshot=snapshot)
            reporter.effective_settings = job.settings
            return job

        def make_commit() -> Commit:
            assert image
            fixed = {FORMAT_FILE: compat.format_file_content(), compat.INTEGRITY_FILE: None}
            return Commit(directory, {**fixed, **companions, METADATA: image.content(tag)})

        save = RunningSave(directory, tag, self._resources, phases)
        save.start(make_job, make_commit, snapshot=snapshot)
        if snapshot and not self.config.keep_staging:
            self.release()
        return save


def _preprocessed(state: dict[str, Any], directory: Directory) -> _Preparation:
    """For a state that `dist_checkpointing.save` has split, and whose `common.pt` it has written."""

    def prepare() -> tuple[Shards, dict[str, bytes | None], Any]:
        companions: dict[str, bytes | None] = {COMMON_FILE: None}
        if not compat.COMMON_STATE_IS_IN_DCP and ranks.rank() == 0:
            with (
                contextlib.suppress(FileNotFoundError),
                open(os.path.join(directory, COMMON_FILE), "rb") as file,
            ):
                companions[COMMON_FILE] = file.read()
        return split(state)[0], companions, None

    return prepare


def _request(save: RunningSave) -> Request:
    # Stock queues get a no-op, not None: a running persistent worker would wait for None's result forever.
    return Request(async_fn=tuple, async_fn_args=(), finalize_fns=[save])
