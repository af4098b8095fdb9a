"""The job of pretrain_gpt.py for megatron-core 0.17 to 0.20, where a script builds its own model and data."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig, MockGPTDataset
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.package_info import MINOR
from megatron.training import argument_utils, arguments, get_args, get_tokenizer, global_vars, pretrain


def model_provider(pre_process: bool = True, post_process: bool = True, **options: Any) -> GPTModel:
    args = get_args()
    return GPTModel(
        options.get("config") or arguments.core_transformer_config_from_args(args),
        get_gpt_layer_local_spec(),
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
    )


def datasets(sample_counts: list[int], vp_stage: int | None = None) -> Any:
    args = get_args()
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        tokenizer=get_tokenizer(),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    # Every rank reads the same data, so that no batch has to be broadcast.
    return BlendedMegatronDatasetBuilder(MockGPTDataset, sample_counts, lambda: True, config).build()


datasets.is_distributed = True


def loss(mask: torch.Tensor, losses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    total = (losses.float() * mask).sum()
    tokens = mask.sum().to(torch.int)
    return total, tokens, {"lm loss": torch.stack([total.detach(), tokens])}


def forward_step(
    batches: Iterator[dict[str, torch.Tensor]], model: torch.nn.Module
) -> tuple[torch.Tensor, Callable[..., Any]]:
    batch = {name: tensor.cuda() for name, tensor in next(batches).items()}
    losses = model(batch["tokens"], batch["position_ids"], batch["attention_mask"], labels=batch["labels"])
    return losses, partial(loss, batch["loss_mask"])


def main() -> None:
    job = {
        "train_valid_test_dataset_provider": datasets,
        "model_provider": model_provider,
        "model_type": ModelType.encoder_or_decoder,
        "forward_step_func": forward_step,
    }
    if MINOR == 17:
        pretrain(**job)
        return
    args = arguments.parse_and_validate_args()
    model = argument_utils.gpt_config_from_args(args) if MINOR >= 19 else None
    config = argument_utils.pretrain_cfg_container_from_args(args, model)
    if MINOR >= 20:
        global_vars.set_run_config(config)
        global_vars.initialize_runtime_services(args, training=True)
        argument_utils.resolve_tokenizer_vocab_size(config, args.padded_vocab_size)
    pretrain(config, **job)


if __name__ == "__main__":
    main()
