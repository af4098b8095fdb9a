"""`ModelParallelStrategy` (FSDP2): a DCP directory with a `meta.pt`, or on request one file."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

import torch.distributed.checkpoint as dcp
from lightning.pytorch.strategies import ModelParallelStrategy

from megatron_plugin.errors import FastCkptError, LoadError, SaveError
from megatron_plugin.format import tensors
from megatron_plugin.format.names import LIGHTNING_STATE
from megatron_plugin.ranks import Ranks
from megatron_plugin.strategies.dcp_reader import FastReader
from megatron_plugin.strategies.dcp_writer import FastWriter

from . import lightning_hooks
from .intercept import inherits
from .single_file import SingleFile, has_stock_io


class Fsdp(SingleFile):
    sharded = True

    @staticmethod
    def fits(strategy: Any) -> bool:
        return inherits(strategy, ModelParallelStrategy, "save_checkpoint", "load_checkpoint") and (
            lightning_hooks.saves_shards(strategy) or has_stock_io(strategy)
        )

    def attach(self) -> None:
        strategy = self.trainer.strategy
        if lightning_hooks.saves_shards(strategy):
            lightning_hooks.write_shards_with(strategy, self._write_shards, self.writes)
        else:
            super().attach()

    def loader(self, original: Any, path: Any) -> Any:
        if not self.writes(path):
            return original
        return lightning_hooks.reading_shards_with(self.trainer.strategy, self._read_shards)

    def knows(self, location: str) -> bool:
        return os.path.exists(location)

    def _write_shards(self, shards: dict[str, Any], rest: dict[str, Any], path: Any) -> None:
        directory, started = os.fspath(path), time.monotonic()
        doing, writer = f"saving {directory}", FastWriter(directory, self.config)
        # Committed with the shards: an overwritten checkpoint must not pair new weights with an old step.
        ranks = Ranks()
        content = ranks.on_each(lambda: tensors.serialize(rest) if ranks.is_first else b"", doing=doing)
        writer.companions[LIGHTNING_STATE] = content
        with _as_our_error(doing, SaveError):
            dcp.save(shards, storage_writer=writer)
        if writer.job:
            self.clock.note_sync_job(writer.job, started)

    def _read_shards(self, state: dict[str, Any], path: Any) -> None:
        reader = FastReader(path, self.config)
        with _as_our_error(f"loading {path}", LoadError):
            dcp.load(state, storage_reader=reader)
        self.bytes_read += reader.nbytes


@contextlib.contextmanager
def _as_our_error(doing: str, kind: type[FastCkptError]) -> Iterator[None]:
    """DCP gives every rank all the failures, in an error that is no `Exception`."""
    try:
        yield
    except dcp.CheckpointException as failure:
        rank, (cause, _) = min(failure.failures.items())
        if isinstance(cause, FastCkptError):
            raise type(cause)(f"{doing} failed on rank {rank}: {cause}") from failure
        raise kind(f"{doing} failed on rank {rank}: {cause!r}") from failure
