"""What torchtitan's ranks run: its own manager, optimizers, schedulers and W&B logger, under FSDP2.

Its own loop needs a GPU, so this one makes the same calls in the same order. It never names the plugin.
"""

import os
import signal
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer
from torchtitan.config import Function
from torchtitan.observability.metrics import BaseLogger, WandBLogger

from tests.clients.scripts.job import network
from tests.nemo_plugin.faults import die_together, wait_for_commits
from tests.support.faults import path_of


class Engine:
    def __init__(self, steps: int) -> None:
        self.step, self.config = 0, SimpleNamespace(training=SimpleNamespace(steps=steps))

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step = state["step"]


class DataLoader:
    """As in torchtitan's, each rank's position has a key of its own."""

    def __init__(self) -> None:
        self._key, self._position = f"dp_rank_{dist.get_rank()}", {"batches": 0}

    def __next__(self) -> torch.Tensor:
        self._position["batches"] += 1
        seed = 1000 * dist.get_rank() + self._position["batches"]
        return torch.randn(4, 16, generator=torch.Generator().manual_seed(seed))

    def state_dict(self) -> dict[str, Any]:
        return {self._key: self._position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position = state[self._key]


class SameNames:
    """A state dict adapter for a model whose names are Hugging Face's already."""

    fqn_to_index_mapping = hf_assets_path = None

    def to_hf(self, state: dict[str, Any], **_: bool) -> dict[str, Any]:
        return state

    from_hf = to_hf

    def get_hf_storage_reader(self, path: str, from_quantized: bool) -> dcp.HuggingFaceStorageReader:
        return dcp.HuggingFaceStorageReader(path)


class ManagerWithItsOwnSave(CheckpointManager):
    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        return super()._save(curr_step, last_step)


def train(
    directory: str,
    plugin: bool,
    seen: dict[str, Any],
    *,
    steps: int,
    until: int | None = None,
    killed_after: int | None = None,
    killed_in_save: int | None = None,
    makes_seed: bool = False,
    wandb: bool = False,
    **options: Any,
) -> None:
    """Saves in `directory`/checkpoints, and notes this rank's losses in `seen`."""
    dist.init_process_group("gloo")
    logger = WandBLogger(directory) if wandb and dist.get_rank() == 0 else BaseLogger()
    model = fully_shard(network("save"), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizers = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=0.01)]).build(
        model_parts=[model]
    )
    schedulers = LRSchedulersContainer.Config(warmup_steps=5).build(optimizers=optimizers, training_steps=100)
    engine, loader = Engine(steps), DataLoader()
    manager = _build_manager(
        directory,
        options,
        model_parts=[model],
        optimizers=optimizers,
        lr_schedulers=schedulers,
        extra_states={"train_state": engine, "dataloader": loader},
    )
    if killed_in_save:
        _die_at_a_write_to(f"/step-{killed_in_save}/")
    if makes_seed:
        manager.save(0, last_step=True)

    seen["losses"] = {}
    try:
        manager.load(options.get("load_step", -1))
        while engine.step < (until or steps):
            loss = model(next(loader)).square().mean()
            loss.backward()
            manager.maybe_wait_for_staging()
            optimizers.step()
            optimizers.zero_grad()
            schedulers.step()
            engine.step += 1
            seen["losses"][engine.step] = loss.item()
            logger.log({"loss": _sum_of_all_ranks(loss)}, engine.step)
            manager.save(engine.step, last_step=engine.step == steps)
            if killed_after:
                wait_for_commits()
            if engine.step == killed_after:
                logger.close()
                die_together()
    finally:
        manager.close()
        logger.close()
    dist.destroy_process_group()


def _build_manager(directory: str, options: dict[str, Any], **parts: Any) -> CheckpointManager:
    kind = ManagerWithItsOwnSave if options.pop("subclass", False) else CheckpointManager
    if exempt := options.pop("exempt", None):
        options["purge_exempt"] = Function.Config(fn=lambda step: step == exempt)
    config = CheckpointManager.Config(**{"folder": "checkpoints"} | options)
    manager = kind(config, ema=None, sd_adapter=SameNames(), base_folder=directory, **parts)
    if config.async_mode == "async_with_pinned_mem":  # The stager that it would make needs a GPU.
        manager.stager = DefaultStager(
            StagingOptions(
                use_pinned_memory=False,
                use_shared_memory=True,
                use_async_staging=True,
                use_non_blocking_copy=False,
            )
        )
    return manager


def _sum_of_all_ranks(loss: torch.Tensor) -> float:
    dist.all_reduce(total := loss.detach().double())
    return total.item()


def _die_at_a_write_to(directory: str) -> None:
    write = os.pwrite

    def write_or_die(descriptor: int, *arguments: Any) -> int:
        if directory in path_of(descriptor):
            os.kill(os.getpid(), signal.SIGKILL)
        return write(descriptor, *arguments)

    os.pwrite = write_or_die
