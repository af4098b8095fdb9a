"""Stand-ins for the `save` and `load` of torchtitan's checkpoint managers."""

from typing import Any

from ..patching import switch_state
from ..trainers.torchtitan.hooks import adapter_of
from . import saves


def save(original: Any, manager: Any, *args: Any, **kwargs: Any) -> Any:
    if adapter := _adapter(manager):
        return adapter.save(original, manager, *args, **kwargs)
    return original(manager, *args, **kwargs)


def load(original: Any, manager: Any, *args: Any, **kwargs: Any) -> Any:
    if adapter := _adapter(manager):
        return adapter.load(original, manager, *args, **kwargs)
    return original(manager, *args, **kwargs)


def _adapter(manager: Any) -> Any:
    """`save` is called after every step, so a bad setting is left for DCP's stand-in to refuse."""
    switch_state.used, clock = True, saves.clock_for_a_load()
    return adapter_of(manager, clock) if clock else None
