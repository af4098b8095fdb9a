"""Trains a small GPT with Megatron Bridge's `pretrain` and offline W&B. Run it again to resume.

WANDB_MODE=offline torchrun --nproc-per-node 2 -m examples.bridge.on_cpu examples/bridge/pretrain.py /tmp/run
"""

import argparse
from typing import Any

import torch
from megatron.bridge.models.gpt_provider import GPTModelProvider, local_layer_spec
from megatron.bridge.training import config
from megatron.bridge.training.gpt_step import forward_step
from megatron.bridge.training.pretrain import pretrain

SEQUENCE_LENGTH = 16


def configuration(directory: str, **checkpoint: Any) -> config.ConfigContainer:
    """`checkpoint` goes to `CheckpointConfig`."""
    model = GPTModelProvider(
        num_layers=2,
        hidden_size=32,
        num_attention_heads=4,
        seq_length=SEQUENCE_LENGTH,
        # The rest does without Transformer Engine, Apex and a GPU.
        transformer_impl="local",
        transformer_layer_spec=local_layer_spec,
        use_cpu_initialization=True,
        gradient_accumulation_fusion=False,
        masked_softmax_fusion=False,
        cross_entropy_loss_fusion=False,
    )
    checkpoints = f"{directory}/checkpoints"
    return config.ConfigContainer(
        model=model,
        train=config.TrainingConfig(train_iters=7, micro_batch_size=2, global_batch_size=4),
        validation=config.ValidationConfig(eval_iters=0, eval_interval=1000),
        optimizer=config.OptimizerConfig(lr=1e-3, min_lr=1e-3),
        scheduler=config.SchedulerConfig(start_weight_decay=0.0, end_weight_decay=0.0),
        dataset=config.MockGPTDatasetConfig(
            seq_length=SEQUENCE_LENGTH,
            random_seed=1234,
            split="1,0,0",
            dataloader_type="single",
            num_workers=0,
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
            skip_getting_attention_mask_from_dataset=False,
        ),
        tokenizer=config.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=128),
        dist=config.DistributedInitConfig(
            distributed_backend="nccl" if torch.cuda.is_available() else "gloo"
        ),
        logger=config.LoggerConfig(
            log_interval=1,
            tensorboard_dir=f"{directory}/tensorboard",
            wandb_project="fast-ckpt-example",
            wandb_exp_name="bridge",
            wandb_save_dir=directory,
        ),
        checkpoint=config.CheckpointConfig(
            **{"save": checkpoints, "load": checkpoints, "save_interval": 3} | checkpoint
        ),
    )


def main() -> None:
    import nemo_plugin.bridge  # noqa: F401  (lets Bridge build the class)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory")
    parser.add_argument("--async-save", action="store_true", help="needs nvidia-resiliency-ext")
    options = parser.parse_args()
    manager = "nemo_plugin.bridge.FastCheckpointManager"
    pretrain(
        configuration(options.directory, custom_manager_class=manager, async_save=options.async_save),
        forward_step,
    )


if __name__ == "__main__":
    main()
