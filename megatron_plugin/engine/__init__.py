"""Moves bytes between tensors and stores."""
