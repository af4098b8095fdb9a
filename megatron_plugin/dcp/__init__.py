"""Saving and loading through torch.distributed.checkpoint."""
