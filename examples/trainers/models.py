"""A language model that trains in milliseconds, and its data."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM

_VOCABULARY = 64


def tiny_llama() -> LlamaForCausalLM:
    """Its dropout makes the losses depend on the random state too."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=_VOCABULARY, attention_dropout=0.1, **sizes))


def tokens(number: int, rows: int = 2) -> torch.Tensor:
    return torch.randint(_VOCABULARY, (rows, 8), generator=torch.Generator().manual_seed(number))
