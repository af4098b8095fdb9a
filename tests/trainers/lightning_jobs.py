"""What the ranks of a plain Lightning job run. It never names the plugin."""

import os
from typing import Any

import torch
import wandb
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from tests.nemo_plugin import faults


class Model(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(16, 256), torch.nn.Tanh(), torch.nn.Linear(256, 4))
        self.losses: dict[int, float] = {}

    def configure_model(self) -> None:
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)

    def training_step(self, batch: Any, batch_index: int) -> torch.Tensor:
        seed = 10 * self.global_step + self.global_rank
        loss = self.net(torch.randn(2, 16, generator=torch.Generator().manual_seed(seed))).square().mean()
        self.losses[self.global_step + 1] = loss.item()
        if wandb.run:
            wandb.log({"loss": loss.item()})
        return loss


class Peeks(Callback):
    """Notes what is in the directory as each step begins, and lets held writes go on before the sixth."""

    def __init__(self, directory: str, seen: dict[str, Any]) -> None:
        self._directory, self._listings = directory, seen.setdefault("listings", {})

    def _note(self, when: int | str) -> None:
        names = os.listdir(self._directory) if os.path.isdir(self._directory) else []
        self._listings[when] = sorted(name for name in names if name.endswith(".ckpt"))

    def on_train_epoch_end(self, *args: Any) -> None:
        self._note("epoch")

    def on_train_batch_start(self, trainer: Trainer, *args: Any) -> None:
        self._note(trainer.global_step)
        if trainer.global_step == 5:
            faults.release.set()


def train(
    directory: str,
    plugin: bool,
    seen: dict[str, Any],
    *,
    sharded: bool = False,
    until: int = 7,
    interval: int = 3,
    resume: str = "last",
    logs: bool = False,
    peeks: bool = False,
    fits_again: bool = False,
    **policy: Any,
) -> None:
    ranks, checkpoints = int(os.environ["WORLD_SIZE"]), f"{directory}/checkpoints"
    policy = {"save_top_k": -1, "save_last": True} | policy
    saves = ModelCheckpoint(checkpoints, "{step}", every_n_train_steps=1, **policy)
    skips = saves._should_skip_saving_checkpoint

    def skips_between_intervals(trainer: Trainer) -> bool:
        """Like the other trainers of the contract, it also saves the step at which it stops."""
        return skips(trainer) or bool(trainer.global_step % interval and trainer.global_step != until)

    saves._should_skip_saving_checkpoint = skips_between_intervals
    trainer = Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=ModelParallelStrategy(ranks, 1) if sharded else "ddp" if ranks > 1 else "auto",
        use_distributed_sampler=False,
        max_steps=until,
        callbacks=[saves, *([Peeks(checkpoints, seen)] if peeks else [])],
        logger=WandbLogger(save_dir=directory) if logs else False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    seen["losses"] = (model := Model()).losses
    try:
        before = list(trainer.callbacks)
        trainer.fit(model, DataLoader(range(100)), ckpt_path=resume)
        assert trainer.callbacks == before
        if fits_again:
            trainer.fit_loop.epoch_loop.max_steps = 9
            trainer.fit(model, DataLoader(range(100)))
    finally:
        wandb.finish()
