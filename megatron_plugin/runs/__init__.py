"""A run's checkpoints: which are whole, which to resume from, and which to delete."""
