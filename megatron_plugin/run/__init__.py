"""The owner of a job's checkpoints, which every adapter calls."""
