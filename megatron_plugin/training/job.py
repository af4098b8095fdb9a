"""What saving and loading share in one Megatron-LM job."""

from typing import Any

from megatron.training import global_vars

from ..config import FastCkptConfig
from ..mcore.run import MegatronRun
from ..timing.clock import Clock
from . import internals


class Job:
    def __init__(self, config: FastCkptConfig) -> None:
        self.arguments: Any = None  # as parsed, before Megatron has made them global
        self.run = MegatronRun(lambda: internals.run_options(self.option("save"), self.option), Clock(config))

    def option(self, name: str) -> Any:
        return internals.option(name, self.arguments)

    def reach_buckets(self, *, saves: bool) -> None:
        sources = [self.option(name) for name in ("load", "pretrained_checkpoint")]
        self.run.reach_buckets(internals.checkpoint_modules(), sources, saves=saves)

    def begin_call(self) -> MegatronRun:
        """Before a save or a load. A script may have changed its directories, or started TensorBoard."""
        self.reach_buckets(saves=False)
        self.run.log_to(global_vars.get_tensorboard_writer())
        return self.run
