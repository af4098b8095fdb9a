"""torchtitan's `CheckpointManager` under FSDP2."""

from pathlib import Path

from tests.adapters.driver import LAST_STEP, Options, Ranks
from tests.adapters.drivers.forked import ForkedDriver


class Torchtitan(ForkedDriver):
    marker = "clients"
    jobs = "tests.clients.torchtitan_jobs"
    tensor, loss = "0.weight", "loss"
    name_of_step_5 = "step-5"
    moment = "optimizer.state.0.weight.exp_avg"

    def launch(self, home: Path, options: Options) -> Ranks:
        return self.run(
            home,
            options,
            steps=LAST_STEP,
            until=options.until,
            interval=options.interval,
            load_step=options.named_step or -1,
            async_mode="async" if options.asynchronous else "disabled",
            killed_after=options.killed_after,
            last_save_model_only=False,
            wandb=True,
        )

    def paths(self, home: Path, step: int) -> list[Path]:
        return list(self.directory(home).glob(f"step-{step}"))
