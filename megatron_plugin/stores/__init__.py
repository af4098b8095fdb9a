"""Bytes at a place. Knows nothing of tensors or ranks."""
