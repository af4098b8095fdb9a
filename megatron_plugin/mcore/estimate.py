"""How large a checkpoint will be, before there is one."""

from typing import Any

from megatron.core import parallel_state

_ADAM_BYTES_PER_PARAMETER = 12  # an fp32 copy and two moments


def expected_bytes(model: Any, with_adam: bool) -> int:
    """A guess at this rank's share of a checkpoint. The pool grows if it is short."""
    if not parallel_state.is_initialized():  # the script has process groups of its own
        return 0
    dense_ranks = parallel_state.get_data_parallel_world_size(with_context_parallel=True)
    expert_ranks = parallel_state.get_expert_data_parallel_world_size()
    return sum(
        weight.numel()
        * (weight.element_size() + _ADAM_BYTES_PER_PARAMETER * (with_adam and weight.requires_grad))
        // max(1, dense_ranks if getattr(weight, "allreduce", True) else expert_ranks)
        for chunk in model
        for weight in chunk.parameters()
    )
