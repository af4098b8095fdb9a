"""Our writer as a `CheckpointEngine`, which is DeepSpeed's own extension point."""

import contextlib
from collections.abc import Iterator
from typing import Any

from deepspeed.runtime.checkpoint_engine import TorchCheckpointEngine

from ...run.file_step import FileStep


class StepEngine(TorchCheckpointEngine):
    """It puts all of DeepSpeed's files into one step."""

    def __init__(self, theirs: Any, files: FileStep) -> None:
        self.__dict__.update(vars(theirs))
        self._files = files

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        super().makedirs(self._files.redirect(path), exist_ok)

    def save(self, state_dict: Any, path: str) -> None:
        self._files.torch_save(state_dict, self._files.redirect(path))


@contextlib.contextmanager
def saving_into(files: FileStep, engine: Any) -> Iterator[None]:
    """It is there only during a save, because DeepSpeed's loads look at the class of their engine."""
    theirs = engine.checkpoint_engine
    engine.checkpoint_engine = StepEngine(theirs, files)
    try:
        yield
    finally:
        engine.checkpoint_engine = theirs
