"""A user's callback that gets between the two saves of a step."""

from typing import Any

import torch
from lightning.pytorch import Callback


class Meddler(Callback):
    """`nudge` changes a value before each step's second save. `replace ...` saves over one at the end."""

    def __init__(self, meddling: str) -> None:
        self.meddling, self.saved_step = meddling, None

    def on_save_checkpoint(self, trainer: Any, model: Any, checkpoint: dict[str, Any]) -> None:
        if self.meddling == "nudge" and self.saved_step == trainer.global_step:
            _nudge(trainer, model)
        self.saved_step = trainer.global_step

    def on_train_end(self, trainer: Any, model: Any) -> None:
        if self.meddling.startswith("replace"):
            owner = trainer.checkpoint_callback
            newest = max(owner.best_k_models, key=lambda path: path.rpartition("step=")[2])
            _nudge(trainer, model)
            io = trainer.strategy.checkpoint_io
            options = {"finalize_fn": lambda: None} if hasattr(io, "async_calls_queue") else None
            path = owner.last_model_path if self.meddling == "replace last" else newest
            trainer.save_checkpoint(path, storage_options=options)


def _nudge(trainer: Any, model: Any) -> None:
    """On the last rank alone, in a weight that is sharded, and without raising its version."""
    weight = next(model.parameters())
    if trainer.global_rank == trainer.world_size - 1:
        with torch.no_grad():
            (weight.to_local() if hasattr(weight, "to_local") else weight).data[-1, -1] += 1
