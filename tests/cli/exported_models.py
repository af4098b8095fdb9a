"""A tiny transformers model, and the check that `from_pretrained` gets it back from an export."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

TOKENS = torch.arange(16).view(2, 8)


def tiny_model(config_directory: Path, *, tied: bool = False) -> LlamaForCausalLM:
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=32, tie_word_embeddings=tied, **sizes)
    config.save_pretrained(config_directory)
    return LlamaForCausalLM(config)


def logits_of(model: torch.nn.Module) -> torch.Tensor:
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def assert_loads_with_logits(export: Path, logits: torch.Tensor) -> None:
    model, found = AutoModelForCausalLM.from_pretrained(export, output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"] and not found["mismatched_keys"]
    torch.testing.assert_close(logits_of(model), logits, rtol=0, atol=0)
