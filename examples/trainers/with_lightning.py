"""A Lightning job that resumes if it can: `python -m examples.trainers.with_lightning RUN STEPS`."""

import sys

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader


class Model(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Linear(16, 4)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return self.net(batch).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


run, steps = sys.argv[1], int(sys.argv[2])
saves = ModelCheckpoint(run, every_n_train_steps=10, save_top_k=-1, save_last=True)
trainer = Trainer(accelerator="cpu", max_steps=steps, callbacks=[saves], logger=False)
trainer.fit(Model(), DataLoader(torch.randn(400, 16), batch_size=4), ckpt_path="last")
