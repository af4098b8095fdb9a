"""The local tier: checkpoints on the nodes themselves, with copies on other nodes."""
