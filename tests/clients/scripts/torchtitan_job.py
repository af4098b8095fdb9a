"""torchtitan's CheckpointManager, optimizers and schedulers over an FSDP2 model. MODE is `async_mode`."""

import job
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer


class Progress:
    step = 0

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step = state["step"]


def main() -> None:
    options = job.arguments()
    dist.init_process_group("gloo")
    model = fully_shard(job.network(options.action), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizers = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*")]).build(
        model_parts=[model]
    )
    schedulers = LRSchedulersContainer.Config(warmup_steps=5).build(optimizers=optimizers, training_steps=100)
    progress, mode = Progress(), options.mode or "disabled"
    config = CheckpointManager.Config(folder=options.run.name, interval=job.INTERVAL, async_mode=mode)
    manager = config.build(
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedulers,
        ema=None,
        extra_states={"train_state": progress},
        sd_adapter=None,
        base_folder=str(options.run.parent),
    )

    def leave_values() -> None:
        job.leave_values({key: part.state_dict() for key, part in manager.states.items()}, options.values)

    if options.action == "resume":
        assert manager.load()
        leave_values()
    else:
        for step in job.STEPS:
            manager.maybe_wait_for_staging()
            job.train_step(model, optimizers)
            schedulers.step()
            progress.step = step
            if step == job.LAST_SAVE:
                leave_values()
            manager.save(step)
    manager.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
