"""What saving and loading share in one Megatron job."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from megatron.training import global_vars

from ..config import FastCkptConfig
from ..local.tier import LocalTier, start_tier
from ..mcore.bucket_access import check_saving_to, open_trainer
from ..mcore.tiered import TieredCheckpointer
from ..run.directory import RunOptions, TrackedRun
from ..timing.reporter import reporter
from ..timing.sinks import to_tensorboard
from . import internals


class Job:
    def __init__(self, config: FastCkptConfig) -> None:
        self.config = config
        self.checkpointer = TieredCheckpointer(config)
        self.arguments: Any = None  # as parsed, before Megatron has made them global
        self._runs: dict[RunOptions, TrackedRun] = {}

    def option(self, name: str) -> Any:
        return internals.option(name, self.arguments)

    @property
    def run(self) -> TrackedRun:
        """Where it saves. A script may change that as it goes."""
        options = run_options(self.option("save"), self.option)
        if options not in self._runs:
            self.reach_buckets(saves=False)
            self._runs[options] = TrackedRun(options, self.config)
        return self._runs[options]

    @functools.cached_property
    def tier(self) -> LocalTier | None:
        """Collective at its first use."""
        writes_shards = self.run.writes_shards and not self.option("freeze_all_layers")
        return start_tier(
            self.checkpointer,
            self.run.catalog,
            writes_shards=writes_shards,
            trains=not self.option("skip_train"),
            last_step=self._last_step,
        )

    def _last_step(self) -> int | None:
        """Megatron works it out from --train-samples during set-up, newer releases only in their config."""
        with contextlib.suppress(AttributeError, AssertionError):  # there is no such config, or not yet
            return global_vars.get_run_config().train.train_iters
        return self.option("train_iters")

    @property
    def log_directory(self) -> str:
        return str(self.option("save") or "")

    def reach_buckets(self, *, saves: bool) -> None:
        """At start-up, so that wrong credentials or a missing extra cost no training."""
        places = [self.option(name) for name in ("save", "non_persistent_global_ckpt_dir")]
        sources = [self.option(name) for name in ("load", "pretrained_checkpoint")]
        open_trainer(internals.checkpoint_modules(), [*places, *sources], self.config)
        writes_shards = self.config.backend != "stock" and self.option("ckpt_format") == "torch_dist"
        for place in places if saves else ():
            check_saving_to(place, self.config, writes_shards=writes_shards)

    def attach_sinks(self) -> None:
        reporter.steps_are_iterations = True
        if writer := global_vars.get_tensorboard_writer():
            reporter.attach("TensorBoard", functools.partial(to_tensorboard, writer=writer))


def run_options(directory: Any, option: Callable[[str], Any]) -> RunOptions:
    return RunOptions(
        directory,
        internals.NAMING,
        has_non_persistent=option("non_persistent_ckpt_type") == "global",
        non_persistent_directory=option("non_persistent_global_ckpt_dir"),
        retain_interval=option("save_retain_interval"),
        format=option("ckpt_format") or "torch_dist",
    )
