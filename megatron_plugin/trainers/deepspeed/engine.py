"""Our writer and reader as a `CheckpointEngine`, which is DeepSpeed's own extension point."""

import contextlib
from collections.abc import Iterator
from typing import Any

from deepspeed.runtime.checkpoint_engine import TorchCheckpointEngine

from ...run.checking import CheckedFiles
from ...run.file_step import FileStep


class SavingEngine(TorchCheckpointEngine):
    """It puts all of DeepSpeed's files into one step."""

    def __init__(self, theirs: Any, files: FileStep) -> None:
        self.__dict__.update(vars(theirs))
        self._files = files

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        super().makedirs(self._files.redirect(path), exist_ok)

    def save(self, state_dict: Any, path: str) -> None:
        self._files.torch_save(state_dict, self._files.redirect(path))


class LoadingEngine(TorchCheckpointEngine):
    def __init__(self, theirs: Any, files: CheckedFiles) -> None:
        self.__dict__.update(vars(theirs))
        self._files = files

    def load(self, path: str, map_location: Any = None) -> Any:
        return self._files.torch_load(path, map_location=map_location, weights_only=False)


@contextlib.contextmanager
def using(kind: type, files: FileStep | CheckedFiles, engine: Any) -> Iterator[None]:
    """Ours is there for one call, because DeepSpeed's universal load looks at the class of its engine."""
    theirs = engine.checkpoint_engine
    engine.checkpoint_engine = kind(theirs, files)
    try:
        yield
    finally:
        engine.checkpoint_engine = theirs
