"""torchtitan's adapter. The switch sends the `save` and `load` of each `CheckpointManager` here."""
