"""What verl's ranks run: its own FSDP manager, driven by the methods of its own PPO trainer.

The first rank is the driver too, and a broadcast stands in for Ray's calls. It never names the plugin.
"""

from typing import Any

import torch
import torch.distributed as dist
import wandb
from omegaconf import OmegaConf
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.utils.checkpoint import checkpoint_manager
from verl.utils.checkpoint.checkpoint_handler import CheckpointHandler
from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

from examples.trainers.models import tiny_llama, tokens


class Worker:
    def __init__(self, contents: list[str] | None = None) -> None:
        self._model = fully_shard(tiny_llama(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        self._adam = torch.optim.AdamW(self._model.parameters(), lr=0.01)
        self._schedule = torch.optim.lr_scheduler.ExponentialLR(self._adam, 0.9)
        self._manager = FSDPCheckpointManager(
            self._model,
            self._adam,
            self._schedule,
            checkpoint_config=contents and OmegaConf.create({"load_contents": contents}),
        )
        self.save_checkpoint, self.load_checkpoint = (
            self._manager.save_checkpoint,
            self._manager.load_checkpoint,
        )

    def train(self, step: int) -> float:
        batch = tokens(10 * step + dist.get_rank())
        (loss := self._model(batch, labels=batch).loss).backward()
        self._adam.step()
        self._adam.zero_grad()
        self._schedule.step()
        dist.all_reduce(total := loss.detach().double())
        return total.item()


class WorkerGroup:
    """On the first rank, each call runs on all. The others `serve`."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def __getattr__(self, method: str) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            dist.broadcast_object_list([(method, args, kwargs)])
            return getattr(self._worker, method)(*args, **kwargs)

        return call

    def stop(self, error: BaseException | None) -> None:
        dist.broadcast_object_list([("", (error,), {})])

    def serve(self) -> None:
        while True:
            dist.broadcast_object_list(box := [None])
            method, args, kwargs = box[0]
            if not method:
                if args[0]:
                    raise args[0]
                return
            try:
                getattr(self._worker, method)(*args, **kwargs)
            except Exception as error:  # Ray's workers outlive an error, which goes to the driver.
                print(f"{type(error).__name__} on a worker")


class Loader(list):
    def state_dict(self) -> dict[str, Any]:
        return {"position": torch.zeros(100)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        assert not state["position"].any()


def train(
    directory: str,
    plugin: bool,
    seen: dict[str, Any],
    *,
    until: int = 7,
    interval: int = 3,
    logs: bool = False,
    **options: Any,
) -> None:
    dist.init_process_group("gloo")
    workers, failure = WorkerGroup(Worker(options.pop("load_contents", None))), None
    if dist.get_rank():
        return workers.serve()
    if logs:
        wandb.init(dir=directory)
    driver = RayPPOTrainer.__new__(RayPPOTrainer)
    usual = {"default_local_dir": f"{directory}/checkpoints", "default_hdfs_dir": None, "resume_mode": "auto"}
    trainer = usual | {"del_local_ckpt_after_load": False} | options
    driver.config = OmegaConf.create({"trainer": trainer, "actor_rollout_ref": {"actor": {"checkpoint": {}}}})
    driver.actor_rollout_wg, driver.use_critic, driver.train_dataloader = workers, False, Loader(range(100))
    driver.global_steps, driver.total_training_steps, seen["losses"] = 0, 7, {}
    try:
        driver._load_checkpoint()
        for step in range(driver.global_steps + 1, until + 1):
            driver.global_steps, seen["losses"][step] = step, workers.train(step)
            if logs:
                wandb.log({"loss": seen["losses"][step]})
            if step % interval == 0 or step == until:
                driver._save_checkpoint()
    except Exception as error:
        raise (failure := error) from None
    finally:
        workers.stop(failure)
        wandb.finish()


def train_in_a_loop_of_ones_own(directory: str, plugin: bool, seen: dict[str, Any], *, until: int) -> None:
    """Every rank looks for the latest step, and the first one writes the tracker."""
    dist.init_process_group("gloo")
    worker, run, seen["losses"] = Worker(), f"{directory}/checkpoints", {}
    if latest := checkpoint_manager.find_latest_ckpt_path(run):
        worker.load_checkpoint(f"{latest}/actor")
    for step in range(int(latest.rpartition("_")[2]) + 1 if latest else 1, until + 1):
        seen["losses"][step] = worker.train(step)
        if step % 3 == 0:
            worker.save_checkpoint(f"{run}/global_step_{step}/actor", global_step=step)
            if dist.get_rank() == 0:
                with open(f"{run}/latest_checkpointed_iteration.txt", "w") as tracker:
                    tracker.write(str(step))


def train_supervised(directory: str, plugin: bool, seen: dict[str, Any], *, until: int) -> None:
    dist.init_process_group("gloo")
    worker, seen["losses"] = Worker(), {}
    worker.is_mp_src_rank_with_outputs, worker.get_data_parallel_rank = lambda: True, dist.get_rank
    handler = CheckpointHandler(
        worker, Loader(), default_local_dir=f"{directory}/checkpoints", lora_train_meta={"r": 1}
    )
    for step in range(handler.load_checkpoint() + 1, until + 1):
        seen["losses"][step] = worker.train(step)
        if step % 3 == 0:
            handler.save_checkpoint(step)
