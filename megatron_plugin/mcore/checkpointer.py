"""One job's saving of Megatron's sharded state."""

import functools
from typing import Any

from ..config import FastCkptConfig
from ..distributed.ranks import Ranks
from ..engine.resources import IoResources
from ..saving.checkpointer import Checkpointer, is_inside_a_save
from ..saving.repeats import DuplicateSaves
from ..saving.serving import served_store
from ..stores import Store, store_at
from ..timing.clock import Clock
from ..util.notices import warn_once
from ..util.paths import Location
from . import compat
from .bucket_access import open_core
from .contents import of_split_state, of_whole_state
from .queue import SaveQueue, request_for


class MegatronCheckpointer(Checkpointer):
    """Adds Megatron's calls, and a queue for its async requests."""

    def __init__(
        self, config: FastCkptConfig, clock: Clock | None = None, resources: IoResources | None = None
    ) -> None:
        super().__init__(config, clock, resources)
        open_core(config)
        self.queue = SaveQueue()
        self.repeats: DuplicateSaves | None = None  # for a framework that saves one step several times

    def save(self, state: dict[str, Any], directory: Location, strategy: Any = None, **options: Any) -> Any:
        """Stands in for `dist_checkpointing.save`. `strategy` only tells whether to write in parallel.

        Unlike that, it skips validation and distribution while the plan holds, and commits the common
        state atomically with the shards.
        """
        if not (store := served_store(directory, self.config)):
            return compat.stock_save(state, directory, strategy, **options)
        if unknown := compat.unknown_option(options):
            text = f"fast-ckpt does not know the argument {unknown} of a save, so Megatron's own code saves"
            warn_once(text, key="stock writer")
            return self.save_as_stock(state, directory, strategy, **options)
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

    def save_as_stock(self, state: dict[str, Any], directory: Location, strategy: Any, **options: Any) -> Any:
        """Megatron's own save expects the directory, which our callers leave to our writer to make."""
        if store := store_at(directory, self.config.timeout):
            Ranks(options.get("process_group")).on_each(store.make, doing=f"saving {store.path}")
        return compat.stock_save(state, directory, strategy, **options)

    def save_shards(self, state: dict[str, Any], store: Store, *, asynchronous: bool) -> Any:
        """A strategy's part of `dist_checkpointing.save`."""
        ranks = Ranks()
        take = functools.partial(of_split_state, state, store, ranks)
        return self.start(take, store, ranks, asynchronous, hand_out=request_for)

    def poll(self, *, blocking: bool = False) -> None:
        """Take the queued saves as far as they go without waiting, or with `blocking` to their end."""
        if not is_inside_a_save():  # A signal handler must not finalize what it has interrupted.
            self.queue.maybe_finalize_async_calls(blocking)

    def close(self, abort: bool = False) -> None:
        self.queue.close(abort)
        super().close(abort)
