"""Two Ray actors that save with DCP, and a driver that has the W&B run.

MODE is the actors' variables, as JSON.
"""

import argparse
from pathlib import Path

import job
import ray
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import wandb
from ray_cluster import RANKS, cluster
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


@ray.remote
class Worker:
    def __init__(self, rank: int, rendezvous: str, action: str) -> None:
        dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=RANKS)
        self.model = fully_shard(job.network(action), mesh=init_device_mesh("cpu", (RANKS,)))
        self.optimizer = torch.optim.AdamW(self.model.parameters())

    def train_step(self) -> None:
        job.train_step(self.model, self.optimizer)

    def state(self) -> dict[str, dict]:
        return dict(zip(("model", "optimizer"), get_state_dict(self.model, self.optimizer), strict=True))

    def save(self, directory: Path) -> None:
        dcp.save(self.state(), checkpoint_id=directory)

    def load(self, directory: Path) -> None:
        state = self.state()
        dcp.load(state, checkpoint_id=directory)
        set_state_dict(
            self.model, self.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )

    def leave_values(self, directory: Path) -> None:
        job.leave_values(self.state(), directory)


def drive(options: argparse.Namespace, scratch: str) -> None:
    rendezvous = f"file://{scratch}/store"
    workers = [Worker.remote(rank, rendezvous, options.action) for rank in range(RANKS)]

    def on_all(method: str, *arguments: Path) -> None:
        ray.get([getattr(worker, method).remote(*arguments) for worker in workers])

    if options.action == "resume":
        on_all("load", options.run / f"global_step_{job.LAST_SAVE}" / "actor")
        on_all("leave_values", options.values)
        return
    run = wandb.init(dir=options.values.parent, mode="offline")
    for step in job.STEPS:
        on_all("train_step")
        if step == job.LAST_SAVE:
            on_all("leave_values", options.values)
        if step % job.INTERVAL == 0:
            on_all("save", options.run / f"global_step_{step}" / "actor")
        run.log({"reward": step / 2}, step=step)
    run.finish()


def main() -> None:
    options = job.arguments()
    with cluster(options.mode) as scratch:
        drive(options, scratch)


if __name__ == "__main__":
    main()
