"""Trains a small NeMo 3 model under `exp_manager`, on CPU, with offline W&B. Run it again to resume.

python examples/nemo3/train.py exp_manager.exp_dir=/tmp/run
python examples/nemo3/train.py exp_manager.exp_dir=/tmp/fsdp --config-name fsdp2
"""

import torch
from lightning.pytorch import Trainer
from nemo.core import ModelPT
from nemo.core.config import hydra_runner
from nemo.utils.exp_manager import exp_manager
from nemo.utils.trainer_utils import resolve_trainer_cfg
from omegaconf import DictConfig
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

FEATURES = 16


class TinyModel(ModelPT):
    def __init__(self, cfg: DictConfig, trainer: Trainer | None = None) -> None:
        super().__init__(cfg, trainer)
        self.net = torch.nn.Sequential(
            torch.nn.Linear(FEATURES, cfg.hidden_size), torch.nn.Tanh(), torch.nn.Linear(cfg.hidden_size, 2)
        )

    def configure_model(self) -> None:
        if self.device_mesh is not None:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch: torch.Tensor, batch_index: int) -> torch.Tensor:
        loss = self._loss(batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: torch.Tensor, batch_index: int) -> None:
        self.log("val_loss", self._loss(batch), sync_dist=True)

    def train_dataloader(self) -> DataLoader:
        return _same_batches(100)

    def val_dataloader(self) -> DataLoader:
        return _same_batches(2)

    def setup_training_data(self, config: DictConfig) -> None:
        pass

    def setup_validation_data(self, config: DictConfig) -> None:
        pass

    @classmethod
    def list_available_models(cls) -> list:
        return []

    def _loss(self, batch: torch.Tensor) -> torch.Tensor:
        return (self.net(batch) - batch[:, :2]).pow(2).mean()


def _same_batches(count: int) -> DataLoader:
    """Lightning does not resume a loader's position, which then makes no difference."""
    batch = torch.linspace(-1, 1, 4 * FEATURES).view(4, FEATURES)
    return DataLoader([batch] * count, batch_size=None)


def build(cfg: DictConfig) -> tuple[Trainer, TinyModel]:
    torch.manual_seed(0)
    trainer = Trainer(**resolve_trainer_cfg(cfg.trainer))
    if cfg.fast_ckpt is not None:
        from nemo_plugin import FastCheckpointCallback

        trainer.callbacks.append(FastCheckpointCallback(**cfg.fast_ckpt))
    exp_manager(trainer, cfg.exp_manager)
    return trainer, TinyModel(cfg.model, trainer)


@hydra_runner(config_path=".", config_name="config")
def main(cfg: DictConfig) -> None:
    trainer, model = build(cfg)
    trainer.fit(model)


if __name__ == "__main__":
    main()
