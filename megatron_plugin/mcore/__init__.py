"""Saving and loading Megatron Core's sharded state."""
