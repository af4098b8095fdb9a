"""Finds the code that may read or change a checkpoint as soon as the Trainer has saved it."""

from typing import Any

# These upload a checkpoint only if the attribute says so.
_UPLOADS_IF = {"WandbCallback": "_log_model", "MLflowCallback": "_log_artifacts"}
_SAVING_METHODS = ("_save_checkpoint", "save_model", "_save", "_save_optimizer_and_scheduler")
# Their trainers' methods add nothing to a checkpoint.
_KNOWN_PACKAGES = ("transformers", "trl")


def first_reader(trainer: Any) -> str | None:
    """Its name, or None if a checkpoint is left alone until training ends."""
    if trainer.args.push_to_hub:
        return "push_to_hub"
    for name in _SAVING_METHODS:
        if not is_known(method := getattr(trainer, name)):
            return getattr(method, "__qualname__", name)
    for callback in trainer.callback_handler.callbacks:
        method = callback.on_save
        if getattr(method, "__qualname__", "") == "TrainerCallback.on_save":
            continue
        if _package_of(method) != "transformers" or _uploads(callback):
            return f"{type(callback).__name__}.on_save"
    return None


def is_known(method: Any) -> bool:
    return _package_of(method) in _KNOWN_PACKAGES


def _uploads(callback: Any) -> bool:
    option = getattr(callback, _UPLOADS_IF.get(type(callback).__name__, ""), True)
    return getattr(option, "value", option) not in (False, "false", "end")


def _package_of(method: Any) -> str:
    return (getattr(method, "__module__", None) or "").partition(".")[0]
