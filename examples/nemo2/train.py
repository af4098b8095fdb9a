"""Trains a small GPT with NeMo 2's `llm.train` and offline W&B. Run it again to resume.

python examples/nemo2/on_cpu.py examples/nemo2/train.py /tmp/run --async-save
"""

import argparse
import os
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import WandbLogger
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from nemo import lightning as nl
from nemo.collections import llm
from nemo.collections.llm.gpt.data.mock import _MockGPTDataset
from nemo.collections.llm.gpt.model.base import local_layer_spec

SEQUENCE_LENGTH = 16
BATCH_SIZE = 4


class Tokenizer(nl.io.IOMixin):
    """Mock data needs only the size, and the default tokenizer would be downloaded."""

    def __init__(self, vocab_size: int = 128) -> None:
        self.vocab_size = vocab_size


class SameBatches(_MockGPTDataset):
    """NeMo's mock data does not resume its position, which then makes no difference."""

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return super().__getitem__(index % BATCH_SIZE)


class Data(llm.MockDataModule):
    def setup(self, stage: str = "") -> None:
        # NeMo's own passes `create_attention_mask` as the seed, and attention without TE needs the mask.
        dataset = SameBatches(self.tokenizer, "mock", 400, SEQUENCE_LENGTH, create_attention_mask=True)
        self._train_ds = self._validation_ds = self._test_ds = dataset


def model() -> llm.GPTModel:
    config = llm.GPTConfig(
        num_layers=2,
        hidden_size=32,
        ffn_hidden_size=64,
        num_attention_heads=4,
        seq_length=SEQUENCE_LENGTH,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        # The rest does without Transformer Engine, Apex and a GPU.
        transformer_layer_spec=local_layer_spec,
        use_cpu_initialization=True,
        gradient_accumulation_fusion=False,
        masked_softmax_fusion=False,
        persist_layer_norm=False,
        cross_entropy_loss_fusion=False,
        bias_activation_fusion=False,
        bias_dropout_fusion=False,
    )
    return llm.GPTModel(config, tokenizer=Tokenizer())


def trainer_arguments(steps: int) -> dict[str, Any]:
    return {
        "accelerator": "gpu" if torch.cuda.is_available() else "cpu",
        "devices": int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        "max_steps": steps,
        "val_check_interval": 2,
        "limit_val_batches": 1,
        "num_sanity_val_steps": 0,
        "log_every_n_steps": 1,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }


def train_arguments(directory: str, steps: int, callbacks: list[Callback], **strategy: Any) -> dict[str, Any]:
    """The arguments of `llm.train`. `strategy` goes to `MegatronStrategy`."""
    torch.manual_seed(0)
    megatron = nl.MegatronStrategy(ddp=DistributedDataParallelConfig(), **strategy)
    checkpointing = nl.ModelCheckpoint(
        filename="gpt--{val_loss:.3f}-{step}", save_top_k=2, save_optim_on_train_end=True
    )
    wandb = WandbLogger(project="fast-ckpt-example", offline=True, save_dir=directory)
    optimizer = OptimizerConfig(optimizer="adam", lr=1e-2, clip_grad=0.0, use_distributed_optimizer=False)
    return {
        "model": model(),
        "data": Data(
            SEQUENCE_LENGTH, Tokenizer(), micro_batch_size=2, global_batch_size=BATCH_SIZE, num_workers=0
        ),
        "trainer": nl.Trainer(strategy=megatron, callbacks=callbacks, **trainer_arguments(steps)),
        "log": nl.NeMoLogger(log_dir=directory, name="gpt", wandb=wandb, ckpt=checkpointing),
        "optim": nl.MegatronOptimizerModule(optimizer),
        "resume": nl.AutoResume(resume_if_exists=True, resume_ignore_no_checkpoint=True),
    }


def main() -> None:
    from nemo_plugin import FastCheckpointCallback

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--async-save", action="store_true")
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    options = parser.parse_args()
    arguments = train_arguments(
        options.directory,
        options.steps,
        callbacks=[FastCheckpointCallback()],
        ckpt_async_save=options.async_save,
        tensor_model_parallel_size=options.tensor_parallel_size,
    )
    llm.train(**arguments)


if __name__ == "__main__":
    main()
