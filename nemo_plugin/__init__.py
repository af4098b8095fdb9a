"""Fast, verified, timed checkpoints for NeMo. For Megatron Bridge, import `nemo_plugin.bridge`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .callback import FastCheckpointCallback

__all__ = ["FastCheckpointCallback"]


def __getattr__(name: str) -> Any:
    # Resolved on first use: the callback needs Lightning, which Megatron Bridge does not have.
    if name != "FastCheckpointCallback":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .callback import FastCheckpointCallback

    return FastCheckpointCallback
