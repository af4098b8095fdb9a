"""What Accelerate's `save_state` and `load_state` call for FSDP2, which it won't set up itself on a CPU."""

import job
import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import load_fsdp_model, load_fsdp_optimizer, save_fsdp_model, save_fsdp_optimizer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def main() -> None:
    options = job.arguments()
    accelerator = Accelerator(cpu=True)
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type="SHARDED_STATE_DICT")
    model = fully_shard(job.network(options.action), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters())

    def leave_values() -> None:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()["state"]}
        job.leave_values(state, options.values)

    if options.action == "resume":
        directory = str(options.run / f"checkpoint-{job.LAST_SAVE}")
        load_fsdp_model(plugin, accelerator, model, directory)
        load_fsdp_optimizer(plugin, accelerator, optimizer, model, directory)
        leave_values()
    else:
        for step in job.STEPS:
            job.train_step(model, optimizer)
            if step == job.LAST_SAVE:
                leave_values()
            if step % job.INTERVAL == 0:
                directory = str(options.run / f"checkpoint-{step}")
                save_fsdp_model(plugin, accelerator, model, directory)
                save_fsdp_optimizer(plugin, accelerator, optimizer, model, directory)
    accelerator.end_training()


if __name__ == "__main__":
    main()
