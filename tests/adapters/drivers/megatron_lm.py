"""Megatron-LM's `pretrain()`, with the distributed optimizer."""

from pathlib import Path

from tests.adapters.driver import Driver, Options, Ranks
from tests.support.pretrain import Pretrain


class IterationDirectories(Driver):
    """What Megatron-LM and Bridge have in common."""

    tensor, loss = "linear_fc1.weight", "lm loss"
    name_of_step_5 = "iter_0000005"

    def paths(self, home: Path, step: int) -> list[Path]:
        return list(self.directory(home).glob(f"iter_{step:07d}"))


class MegatronLM(IterationDirectories):
    marker = "training"
    moment = "bucket_idx_0.exp_avg"
    loads_optimizer = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.load_state_dict"

    def __init__(self) -> None:
        self._pretrain = Pretrain()

    def launch(self, home: Path, options: Options) -> Ranks:
        arguments = ["--bf16 --use-distributed-optimizer"]
        arguments.append(f"--save-interval {options.interval} --exit-interval {options.until}")
        if options.named_step:
            arguments.append(f"--ckpt-step {options.named_step}")
        if options.asynchronous:
            arguments.append("--async-save")
        return self._pretrain(
            home,
            " ".join(arguments),
            plugin=False,
            hide_plugin="FAST_CKPT" not in options.variables,
            variables=options.variables,
            nodes=options.nodes,
            write_delay_s=options.write_delay_s,
            kill_at_step=options.killed_after and options.killed_after + 1,
            **options.faults,
        )

    def close(self) -> None:
        self._pretrain.close()
