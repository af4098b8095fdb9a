"""One job's saving and loading of Megatron's sharded state."""

import functools
import os
from typing import Any

from ..config import FastCkptConfig
from ..distributed.ranks import Ranks
from ..patching.rebind import Overlay
from ..saving.checkpointer import Checkpointer, is_inside_a_save
from ..saving.repeats import Repeats
from ..saving.serving import served_store
from ..stores import Store
from ..timing.clock import Clock
from ..util.paths import Location
from . import compat
from .bucket_access import open_core
from .contents import of_split_state, of_whole_state
from .load import FastLoadStrategy, load_checked, load_common_state
from .queue import SaveQueue, request_for


class MegatronCheckpointer(Checkpointer):
    """Adds Megatron's calls, and a queue for its async requests."""

    def __init__(self, config: FastCkptConfig, clock: Clock | None = None) -> None:
        super().__init__(config, clock)
        open_core(config)
        self.queue = SaveQueue()
        self.repeats: Repeats | None = None  # for a framework that saves one step several times
        self.bytes_read = 0
        self.last_loaded: str | None = None

    def save(self, state: dict[str, Any], directory: Location, strategy: Any = None, **options: Any) -> Any:
        """Stands in for `dist_checkpointing.save`. `strategy` only tells whether to write in parallel.

        Unlike that, it skips validation and distribution while the plan holds, and commits the common
        state atomically with the shards.
        """
        if not (store := served_store(directory, self.config)):
            return compat.stock_save(state, directory, strategy, **options)
        ranks, asynchronous = Ranks(options.get("process_group")), bool(options.get("async_sharded_save"))
        take = functools.partial(of_whole_state, state, strategy, options, ranks)
        write_manifest = functools.partial(compat.write_integrity_manifest, store.path)
        return self.start(
            take,
            store,
            ranks,
            asynchronous,
            repeats=self.repeats,
            after_commit=write_manifest if options.get("verify_integrity") else None,
            hand_out=request_for,
        )

    def save_shards(self, state: dict[str, Any], store: Store, *, asynchronous: bool) -> Any:
        """A strategy's part of `dist_checkpointing.save`."""
        ranks = Ranks()
        take = functools.partial(of_split_state, state, store, ranks)
        return self.start(take, store, ranks, asynchronous, hand_out=request_for)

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
        if not is_inside_a_save():  # A signal handler must not finalize what it has interrupted.
            self.queue.maybe_finalize_async_calls(blocking)

    def close(self, abort: bool = False) -> None:
        self.queue.close(abort)
        super().close(abort)
