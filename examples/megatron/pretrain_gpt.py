"""An ordinary `pretrain()` script for megatron-core 0.21. It knows nothing of CPUs or of the plugin."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core.enums import ModelType
from megatron.training import pretrain
from megatron.training.argument_utils import (
    gpt_config_from_args,
    gpt_data_config_from_args,
    pretrain_cfg_container_from_args,
)
from megatron.training.arguments import parse_and_validate_args
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.global_vars import set_run_config
from megatron.training.losses import language_model_loss


def datasets(sample_counts: list[int], vp_stage: int | None = None) -> Any:
    # Every rank reads the same data, so that no batch has to be broadcast.
    return build_gpt_datasets(sample_counts, vp_stage, built_on_rank=lambda **_: True)


datasets.is_distributed = True


def forward_step(
    batches: Iterator[dict[str, torch.Tensor]], model: torch.nn.Module
) -> tuple[torch.Tensor, Callable[..., Any]]:
    batch = {name: tensor.cuda() for name, tensor in next(batches).items()}
    losses = model(batch["tokens"], batch["position_ids"], batch["attention_mask"], labels=batch["labels"])
    return losses, partial(language_model_loss, batch["loss_mask"])


if __name__ == "__main__":
    args = parse_and_validate_args()
    config = pretrain_cfg_container_from_args(
        args, gpt_config_from_args(args), data_cfg=gpt_data_config_from_args(args)
    )
    set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)
