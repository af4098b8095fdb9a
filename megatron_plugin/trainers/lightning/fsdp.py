"""`ModelParallelStrategy` (FSDP2): a DCP directory with a `meta.pt`, or on request one file."""

import os
from typing import Any

from lightning.pytorch.strategies import ModelParallelStrategy

from ...patching.fit import inherits
from ...util.paths import absolute
from . import hooks, shards
from .single_file import SingleFile, has_stock_io


class Fsdp(SingleFile):
    sharded = True
    _links_shards = False

    @staticmethod
    def fits(strategy: Any) -> bool:
        return inherits(strategy, ModelParallelStrategy, "save_checkpoint", "load_checkpoint") and (
            hooks.saves_shards(strategy) or has_stock_io(strategy)
        )

    def attach(self) -> None:
        if hooks.saves_shards(self.trainer.strategy):
            hooks.write_shards_with(self.trainer.strategy, self._save_shards)
        else:
            super().attach()

    def loader(self, original: Any, path: Any) -> Any:
        if not self.writes(path):
            return original
        return hooks.reading_shards_with(self.trainer.strategy, self.run.load_state)

    def knows(self, location: str) -> bool:
        return os.path.exists(location)

    def _save_shards(self, original: Any, state: Any, path: Any, /, *args: Any, **kwargs: Any) -> None:
        if not self.writes(path):
            return original(state, path, *args, **kwargs)
        strategy = self.trainer.strategy
        with self.step(self.location(path)) as step:
            save = type(strategy).save_checkpoint
            if checkpoint := shards.collect(save, strategy, state, path, *args, **kwargs):
                step.timed.path = absolute(checkpoint.path)  # Lightning gives all ranks the first one's path.
                repeats = self._repeats if self._links_shards else None
                checkpoint.save_in(step, repeats, asynchronous=self._background.is_asked)


class LinkingFsdp(Fsdp):
    """A step's second checkpoint hard-links the data files of its first.

    That suits names which hold the step. Stock would write over a plain `last.ckpt` in place, and so change
    the other checkpoint too.
    """

    _links_shards = True
