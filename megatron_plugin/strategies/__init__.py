"""Save and load strategies for megatron.core."""
