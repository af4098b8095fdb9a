"""`MegatronRun`: a `TrainerRun` for the trainers that save through Megatron Core."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from ..distributed.ranks import attempt, on_every_rank
from ..errors import SaveError
from ..integrity.kinds import says_zarr
from ..patching.rebind import Overlay, rebound
from ..run.directory import RunOptions
from ..run.trainer_run import TrainerRun
from ..saving.repeats import DuplicateSaves
from ..stores import store_at
from ..stores.node import NodeStore
from ..timing.clock import Clock
from ..timing.reporter import reporter
from ..timing.sinks import to_tensorboard
from ..util.notices import warn_once
from ..util.paths import Location, absolute
from . import compat
from .bucket_access import check_saving_to, open_trainer
from .checkpointer import MegatronCheckpointer
from .contents import of_whole_state
from .estimate import expected_bytes
from .live_state import LoadedShards
from .load import FastLoadStrategy, load_common_state, load_in_place_of
from .local_publishing import LocalTrackerWriter
from .publishing import TrackerWriter
from .queue import request_for
from .trackers import TrackerReader

_LOAD_STRATEGY = "TorchDistLoadShardedStrategy"


class MegatronRun(TrainerRun):
    """Adds stand-ins for Megatron Core's calls, and a queue for their async requests."""

    _checkpointer_class = MegatronCheckpointer
    checkpointer: MegatronCheckpointer

    def __init__(
        self, options: Callable[[], RunOptions], clock: Clock, *, repeats_steps: bool = False
    ) -> None:
        """A trainer that `repeats_steps` saves one step under several names, whose files we then link."""
        super().__init__(options, clock)
        self.queue, self.trackers = self.checkpointer.queue, TrackerReader(self.config)
        if repeats_steps:
            self.checkpointer.repeats = DuplicateSaves(self.checkpointer.resources)
        self.dist_checkpointing = Overlay(
            compat.dist_checkpointing,
            save=self.save_shards,
            load=self.load_shards,
            load_common_state_dict=lambda directory, **options: load_common_state(directory, self.config),
        )

    def reach_buckets(self, modules: list[str], sources: list[Any], *, saves: bool) -> None:
        """Let the trainer's `modules` open URLs. Wrong credentials fail now, and so cost no training."""
        options = self._options()
        places = [options.directory, options.non_persistent_directory]
        open_trainer(modules, [*places, *sources], self.config)
        for place in places if saves else ():
            check_saving_to(place, self.config, writes_shards=self.directory.writes_shards)

    def prepare_for(self, model: Any, *, with_adam: bool, asynchronous: bool) -> None:
        self.prepare(model, expected_bytes(model, with_adam), asynchronous=asynchronous)

    def log_to(self, tensorboard_writer: Any) -> None:
        """For Megatron-LM and Bridge, which log under their iteration."""
        reporter.steps_are_iterations = True
        if tensorboard_writer:
            reporter.attach("TensorBoard", functools.partial(to_tensorboard, writer=tensorboard_writer))

    @contextlib.contextmanager
    def publishing(self, save_checkpoint: Any, schedule: Callable[..., Any]) -> Iterator[Any]:
        """Inside `step`, give a copy of the trainer's `save_checkpoint` that saves through this run.

        The copy passes its async requests to `schedule`. Call it inside the block.
        """
        assert self.saving
        writer = (LocalTrackerWriter if self.saving.is_local else TrackerWriter)(self.saving, save_checkpoint)
        with writer.sharing_failures():
            yield writer.copy(
                dist_checkpointing=self.dist_checkpointing, schedule_async_save=writer.deferring(schedule)
            )

    def save_shards(self, state: dict[str, Any], directory: Any, strategy: Any = None, **options: Any) -> Any:
        """Stands in for `dist_checkpointing.save`."""
        if not ((step := self.saving) and step.is_local):
            if not (options.get("async_sharded_save") or options.get("process_group")):
                self.checkpointer.poll(blocking=True)  # An earlier async save would move the trackers back.
            return self.checkpointer.save(state, directory, strategy, **options)
        if unknown := compat.unknown_option(options):
            raise on_every_rank(SaveError(f"fast-ckpt does not know the argument {unknown} of a save"))
        take = functools.partial(of_whole_state, state, strategy, options, step.timed.ranks)
        return step.start(take, asynchronous=bool(options.get("async_sharded_save")), hand_out=request_for)

    def load_shards(
        self, state: dict[str, Any], directory: Location, strategy: Any = None, **options: Any
    ) -> Any:
        """Stands in for `dist_checkpointing.load`. `strategy` only tells whether to read in parallel."""
        if options.get("verify_integrity") and isinstance(store_at(directory), NodeStore):
            # Megatron's check needs all files on one node. A local step's CRCs are checked instead.
            options["verify_integrity"] = False
        base = getattr(strategy, "base_strategy", strategy)
        ours = base if isinstance(base, FastLoadStrategy) else self._load_strategy()
        loaded, nbytes = load_in_place_of(strategy, ours, state, directory, **options)
        self.note_load(directory, nbytes)
        if self.config.check_resume and self.loading:
            self.loading.shards = attempt(lambda: LoadedShards.of(absolute(directory), loaded))[0]
        return loaded

    def load_shards_or_zarr(self, state: Any, directory: Location, strategy: Any, **options: Any) -> Any:
        """Like `load_shards`, for a trainer whose older checkpoints may be in the zarr format."""
        if (store := store_at(directory, self.config.timeout)) and says_zarr(store):
            warn_once(f"{directory} is in the zarr format; Megatron's own reader loads it, unchecked")
            return compat.stock_load(state, directory, strategy, **options)
        return self.load_shards(state, directory, strategy, **options)

    def load_base(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the function that builds a load strategy by name, and has no hook for another."""
        replacements: dict[str, Any] = {"dist_checkpointing": self.dist_checkpointing}
        # Before 0.17 it takes a default strategy instead, which `load_shards` exchanges for ours.
        if _LOAD_STRATEGY in inspect.unwrap(original).__globals__:
            replacements[_LOAD_STRATEGY] = self._load_strategy
        return rebound(original, **replacements)(*args, **kwargs)

    def note_training(self) -> None:
        self._forget_repeats()
        super().note_training()

    def wait(self) -> None:
        self._forget_repeats()
        self.checkpointer.poll(blocking=True)

    def _forget_repeats(self) -> None:
        if self.checkpointer.repeats:
            self.checkpointer.repeats.forget()

    def _is_saving_to_shared(self) -> bool:
        self.checkpointer.poll()
        return self.queue.has_shared_save

    def _load_strategy(self, **stock_options: Any) -> FastLoadStrategy:
        strategy = FastLoadStrategy(self.config, collective=True)
        strategy.stream_ckpt_dequant = stock_options.get("stream_ckpt_dequant", False)
        return strategy
