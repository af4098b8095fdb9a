"""Asks the callback whether it fits, on trainers that never run."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy

from ...patching.fit import NO_ADAPTER, leave_to_framework
from .callback import VisitingCallback


def idle_trainer(strategy: Any = "auto") -> Trainer:
    """It is the same under Slurm or MPI, and touches no GPU."""
    return Trainer(
        accelerator="cpu", devices=1, strategy=strategy, logger=False, plugins=[LightningEnvironment()]
    )


def check_fit() -> None:
    """Raise if no trainer fits, and warn if only those with FSDP2 don't."""
    VisitingCallback.add_to(idle_trainer())
    try:
        VisitingCallback.add_to(idle_trainer(ModelParallelStrategy()))
    except Exception as error:
        leave_to_framework(error, f"This concerns only FSDP2. {NO_ADAPTER}")
