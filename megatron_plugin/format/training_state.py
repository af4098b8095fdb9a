"""Tells by its key what only training needs. A key that is not known here counts as a weight."""

import re

_TRAINING_STATE = re.compile(
    r"""
    (?: chained_[0-9]+\. )*  # Megatron's ChainedOptimizer
    (?: optim | optimizers? | optimizer_?[0-9]+ | optimizer_states
        | opt_param_scheduler | lr_schedulers?
        | rng_states? | rerun_state_machine (?:_state)?
        | dataloader | train_state  # torchtitan
    ) (?= [./] | $ )
    # Under a prefix of the user's, the name alone could be a module's.
    | [^/]*? \. optim (?:izers?)? (?= \. (?: state | param_groups | distributed ) (?: [./] | $ ) )
    | [^/]* rng_state (?= /shard_ )
    """,
    re.VERBOSE,
)


def training_group(key: str) -> str | None:
    """The start of the key that marks it as an optimizer's, a scheduler's, an RNG's or a rerun's state."""
    match = _TRAINING_STATE.match(key)
    return match[0] if match else None
