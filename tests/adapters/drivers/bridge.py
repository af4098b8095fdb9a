"""Megatron Bridge's `pretrain`."""

from pathlib import Path

from tests.adapters.driver import Options, Ranks
from tests.adapters.drivers.forked import ForkedDriver
from tests.adapters.drivers.megatron_lm import IterationDirectories


class Bridge(ForkedDriver, IterationDirectories):
    marker = "bridge"
    jobs = "tests.nemo_plugin.bridge_jobs"
    moment = "optimizer.state.exp_avg.embedding.word_embeddings.weight"

    def launch(self, home: Path, options: Options) -> Ranks:
        return self.run(
            home,
            options,
            until=options.until,
            save_interval=options.interval,
            ckpt_step=options.named_step,
            async_save=options.asynchronous,
            killed_after=options.killed_after,
        )
