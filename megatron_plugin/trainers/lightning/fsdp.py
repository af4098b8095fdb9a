"""`ModelParallelStrategy` (FSDP2): a DCP directory with a `meta.pt`, or on request one file."""

import functools
import os
from typing import Any

from lightning.pytorch.strategies import ModelParallelStrategy

from ...dcp.contents import DcpContents
from ...distributed.ranks import Ranks
from ...format import tensors
from ...format.names import LIGHTNING_STATE
from ...patching.fit import inherits
from ...saving.repeats import DuplicateSaves
from ...saving.serving import served_store
from ...timing.clock import Clock
from . import hooks
from .single_file import SingleFile, has_stock_io


class _WithLightningState(DcpContents):
    """Committed with the shards: an overwritten checkpoint must not pair new weights with an old step."""

    def __init__(self, shards: dict[str, Any], rest: dict[str, Any], *, is_first: bool) -> None:
        super().__init__(shards, None, is_first=is_first)
        self._rest = tensors.serialize(rest) if is_first else None

    def companions(self) -> dict[str, bytes | None]:
        return {LIGHTNING_STATE: self._rest}


class Fsdp(SingleFile):
    sharded = True

    def __init__(self, trainer: Any, clock: Clock) -> None:
        super().__init__(trainer, clock)
        self._repeats = DuplicateSaves(self.run.checkpointer.resources)

    @staticmethod
    def fits(strategy: Any) -> bool:
        return inherits(strategy, ModelParallelStrategy, "save_checkpoint", "load_checkpoint") and (
            hooks.saves_shards(strategy) or has_stock_io(strategy)
        )

    def attach(self) -> None:
        strategy = self.trainer.strategy
        if hooks.saves_shards(strategy):
            hooks.write_shards_with(strategy, self._write_shards, self.writes)
        else:
            super().attach()

    def after_step(self) -> None:
        super().after_step()
        self._repeats.forget()

    def loader(self, original: Any, path: Any) -> Any:
        if not self.writes(path):
            return original
        return hooks.reading_shards_with(self.trainer.strategy, self.run.load_state)

    def knows(self, location: str) -> bool:
        return os.path.exists(location)

    def _write_shards(self, shards: dict[str, Any], rest: dict[str, Any], path: Any) -> None:
        store, ranks = served_store(path, self.config), Ranks()
        assert store
        take = functools.partial(_WithLightningState, shards, rest, is_first=ranks.is_first)
        self.run.checkpointer.start(take, store, ranks, asynchronous=False, repeats=self._repeats)
