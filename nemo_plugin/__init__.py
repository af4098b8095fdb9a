"""NeMo and Megatron Bridge support."""
