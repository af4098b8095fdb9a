"""Turns one call of Megatron-LM's or Bridge's `save_checkpoint` into a local save."""

from typing import Any

from ..patching.rebind import Overlay
from ..run.step import Step
from .publishing import TrackerWriter

# What tells of a checkpoint in the shared directory, or belongs only there.
_FUNCTIONS = (
    "print_rank_0",
    "append_to_progress_log",
    "save_tokenizer_assets",
    "_save_hf_weights",
    "cleanup_old_non_persistent_checkpoint",
    "ensure_directory_exists",
)
_UPLOADERS = ("wandb_utils", "mlflow_utils", "comet_utils")


class LocalTrackerWriter(TrackerWriter):
    """It moves no tracker and deletes nothing."""

    def __init__(self, step: Step, save_checkpoint: Any) -> None:
        super().__init__(step, save_checkpoint)
        self._checkpoint = step.store

    def _replacements(self) -> dict[str, Any]:
        names = self._names
        silent = {name: _nothing for name in _FUNCTIONS if name in names}
        uploaders = {
            n: Overlay(names[n], on_save_checkpoint_success=_nothing) for n in _UPLOADERS if n in names
        }
        return super()._replacements() | silent | uploaders

    def _checkpoint_name(self, *args: Any, **kwargs: Any) -> str:
        return self._timed.path

    def _previous_step(self, tracker: str) -> int:
        return 0

    def _write_tracker(self, path: str, content: bytes) -> None:
        self._name_run_config()


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass
