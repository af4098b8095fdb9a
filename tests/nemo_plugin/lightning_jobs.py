"""What the ranks of test_lightning.py run: Lightning's own `Trainer`, without NeMo's classes."""

import inspect
from fractions import Fraction
from typing import Any

import pytest
import torch
from lightning.fabric.strategies import model_parallel as fabric_shards
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.strategies import model_parallel as shards
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

_HAS_WEIGHTS_ONLY = "weights_only" in inspect.signature(Trainer.fit).parameters
NAMES = [
    (_CheckpointConnector, "_restore_modules_and_callbacks"),
    (_CheckpointConnector, "resume_start"),
    (ModelCheckpoint, "_save_checkpoint"),
    (shards, "_distributed_checkpoint_save"),
    (shards, "_load_checkpoint"),
    (fabric_shards, "_distributed_checkpoint_load"),
]


class Model(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net, self.losses = torch.nn.Linear(8, 2), []

    def configure_model(self) -> None:
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.1)

    def training_step(self, batch: torch.Tensor, batch_index: int) -> torch.Tensor:
        self.losses.append((loss := self.net(batch).pow(2).mean()).item())
        return loss

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # This loads only if `weights_only=False` arrives, which Lightning itself drops for FSDP2.
        if _HAS_WEIGHTS_ONLY and self.device_mesh is None:
            checkpoint["share"] = Fraction(1, 3)


def train(
    directory: str,
    plugin: bool,
    seen: dict[str, Any],
    *,
    sharded: bool = False,
    steps: int = 4,
    resume: str | None = None,
    like_nemo: bool = False,
    wrap_loader: bool = False,
) -> None:
    if like_nemo:  # the switch adds the callback in a process that has imported it
        import nemo  # noqa: F401
    if wrap_loader:
        load = shards._load_checkpoint
        shards._load_checkpoint = lambda *args, **kwargs: load(*args, **kwargs)
    callbacks = [ModelCheckpoint(f"{directory}/checkpoints", "{step}", every_n_train_steps=2, save_top_k=-1)]
    if plugin:
        from nemo_plugin import FastCheckpointCallback

        callbacks.append(FastCheckpointCallback())
    trainer = Trainer(
        accelerator="cpu",
        strategy=ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=1) if sharded else "auto",
        max_steps=steps,
        callbacks=callbacks,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    model, batches = Model(), DataLoader([torch.ones(4, 8)] * 10, batch_size=None)
    seen["losses"] = model.losses
    trainer.fit(model, batches, ckpt_path=resume, **({"weights_only": False} if _HAS_WEIGHTS_ONLY else {}))


def train_without_each_name(directory: str, plugin: bool, seen: dict[str, Any]) -> None:
    from megatron_plugin import FastCkptError

    for owner, name in NAMES:
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(owner, name)
            with pytest.raises(FastCkptError, match=f"does not fit this Lightning.*{name}"):
                train(directory, plugin, seen, sharded=True)
        assert not seen["losses"], name
        seen["refused"] = seen.get("refused", 0) + 1
