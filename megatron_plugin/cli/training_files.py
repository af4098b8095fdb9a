"""Tells which files of a trainer's checkpoint, and which entries in them, only training needs."""

import os
import re
from collections.abc import Collection

from ..format.training_state import training_group

# ZeRO stage 3 saves empty tensors in these files, and its only weights in the optimizer's.
ZERO_3_MODEL = re.compile(r"zero_pp_rank_[0-9]+_mp_rank_[0-9]+_model_states\.pt")
_ZERO_OPTIMIZER = "_optim_states.pt"
_TRAINING_FILE = re.compile(
    r"""
    (scheduler | scaler | sampler | random_states | rng_state | data) (_[0-9]+)? \. (pt | pth | bin | pkl)
    | training_args\.bin | trainer_state\.json  # Hugging Face
    | (optim | extra_state) _world_size_ .* \.pt  # verl
    | meta\.pt  # Lightning
    """,
    re.VERBOSE,
)
# A file with one of these keys has its weights under those prefixes. The rest is counters and settings.
_WEIGHTS_BY_SIGN = {
    "optimizer_state_dict.zero_stage": ("optimizer_state_dict.fp32_flat_groups.",),
    "ds_version": ("module.", "frozen_param_fragments."),
    "pytorch-lightning_version": ("state_dict.",),
}


def is_training_file(name: str, beside: Collection[str]) -> bool:
    """`name` may be a directory's too."""
    if name.endswith(_ZERO_OPTIMIZER):
        return not any(map(ZERO_3_MODEL.fullmatch, beside))
    return bool(_TRAINING_FILE.fullmatch(name) or training_group(os.path.splitext(name)[0]))


def training_entries(keys: Collection[str]) -> dict[str, str]:
    """Return those of one file's keys that are no weights, each with the name of its group."""
    if weights := next((prefixes for sign, prefixes in _WEIGHTS_BY_SIGN.items() if sign in keys), None):
        return {key: key.partition(".")[0] for key in keys if not key.startswith(weights)}
    return {key: group for key in keys if (group := training_group(key))}
