"""Ray Train's recipe for DCP: each worker saves into a temporary directory, and Ray merges them.

MODE is the workers' variables, as JSON. Each worker adds its losses to what it leaves in VALUES.
"""

import argparse
import tempfile
from pathlib import Path

import job
import ray.train
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ray.train.torch import TorchTrainer
from ray_cluster import RANKS, cluster
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def train(options: argparse.Namespace) -> None:
    model = fully_shard(job.network(options.action), mesh=init_device_mesh("cpu", (RANKS,)))
    optimizer = torch.optim.AdamW(model.parameters())

    def state(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    # `get_state_dict` gives a new optimizer its state by a step, so only a resuming job calls it first.
    done, losses = 0, {}
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as directory:
            dcp.load(loaded := state(0), checkpoint_id=directory)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
        done = loaded["step"]
    for step in job.STEPS[done:]:
        torch.manual_seed(step * RANKS + dist.get_rank())
        losses[step] = job.train_step(model, optimizer)
        if step % job.INTERVAL == 0:
            with tempfile.TemporaryDirectory() as directory:
                dcp.save(state(step), checkpoint_id=directory)
                checkpoint = ray.train.Checkpoint.from_directory(directory)
                ray.train.report({}, checkpoint=checkpoint, checkpoint_dir_name=f"step-{step}")
    job.leave_values(state(step) | {"losses": losses}, options.values)


def main() -> None:
    options = job.arguments()
    run: Path = options.run
    with cluster(options.mode):
        # A run that has the name of an earlier one resumes from that one's last checkpoint.
        TorchTrainer(
            lambda: train(options),
            scaling_config=ray.train.ScalingConfig(num_workers=RANKS),
            run_config=ray.train.RunConfig(name=run.name, storage_path=str(run.parent)),
        ).fit()


if __name__ == "__main__":
    main()
