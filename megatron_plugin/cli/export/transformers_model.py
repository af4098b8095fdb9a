"""Asks transformers which tensors the model of a config has. It is the export's only use of that library."""

import collections
import contextlib
import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ...patching.patch import substitute

# They are tried if a config names no class, as one does that was saved without its model.
_HEADS = (
    "MODEL_FOR_CAUSAL_LM_MAPPING",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "MODEL_FOR_MASKED_LM_MAPPING",
    "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING",
    "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
    "MODEL_MAPPING",
)


class ModelLayout(NamedTuple):
    """One set of names that `from_pretrained` accepts."""

    architecture: str
    shapes: dict[str, tuple[int, ...]]
    tied: list[set[str]]  # One name of each set is enough.
    base_prefix: str  # `from_pretrained` adds or removes it as needed.
    may_lack: Sequence[str]  # These are regular expressions, as the next are.
    may_add: Sequence[str]


def model_layouts(settings: dict[str, Any]) -> list[ModelLayout]:
    """Build the model on the meta device, with no network and no code from the config. May raise anything."""
    with _offline(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import transformers

        if (model_type := settings.get("model_type")) not in transformers.CONFIG_MAPPING:
            raise ValueError(f"transformers {transformers.__version__} has no model_type {model_type!r}")
        if settings.get("quantization_config"):
            raise ValueError("it describes a quantized model")
        config = transformers.CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(settings))
        config._attn_implementation = "eager"  # Another one may need a GPU, or a kernel from the Hub.
        layouts: list[ModelLayout] = []
        for model_class in _model_classes(transformers, config):
            with torch.device("meta"):
                layouts += _layouts(model_class(copy.deepcopy(config)))
        return layouts


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    """Some configs look up a backbone on the Hub. Its variable is read only once, at the import."""
    from huggingface_hub import constants

    before = constants.HF_HUB_OFFLINE
    substitute(constants, "HF_HUB_OFFLINE", True)
    try:
        yield
    finally:
        substitute(constants, "HF_HUB_OFFLINE", before)


def _model_classes(transformers: Any, config: Any) -> list[Any]:
    # FSDP2 renames the class of a model that it shards, and that name ends up in the config.
    named = [getattr(transformers, name.removeprefix("FSDP"), None) for name in config.architectures or ()]
    if not named:
        mappings = (getattr(transformers, name, {}) for name in _HEADS)
        named = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    classes = [it for it in named if isinstance(it, type) and issubclass(it, transformers.PreTrainedModel)]
    if not classes:
        raise ValueError(f"transformers has no model class for {config.architectures or config.model_type}")
    return classes


def _layouts(model: Any) -> Iterator[ModelLayout]:
    states = [model.state_dict(keep_vars=True)]
    # `save_pretrained` gives some models other names than they have in memory, and both kinds load.
    with contextlib.suppress(Exception):
        from transformers.core_model_loading import revert_weight_conversion

        states.append(revert_weight_conversion(model, dict(states[0])))
    may_lack = list(model._keys_to_ignore_on_load_missing or ())
    may_add = [*(model._keys_to_ignore_on_load_unexpected or ()), r"rotary_emb\.inv_freq$", "position_ids$"]
    for state in states:
        by_identity = collections.defaultdict[int, set[str]](set)
        for key, tensor in state.items():
            by_identity[id(tensor)].add(key)
        tied = [keys for keys in by_identity.values() if len(keys) > 1]
        shapes = {key: tuple(tensor.shape) for key, tensor in state.items()}
        yield ModelLayout(type(model).__name__, shapes, tied, model.base_model_prefix, may_lack, may_add)
