"""Attaches our checkpoint manager where a process uses Megatron Bridge."""

from typing import Any

from ..patching import switch_state
from ..patching.arguments import by_position
from ..patching.fit import NO_ADAPTER, Need, check, leave_to_framework
from . import saves


def bridge_manager(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for Bridge's choice of a checkpoint manager."""
    args = by_position(original, 1, args, kwargs)
    options = args[0]
    if named := options.custom_manager_class:
        if named.startswith("nemo_plugin."):
            switch_state.asked = True
            _our_manager()  # whose import lets Bridge build it
        return original(*args, **kwargs)
    if not (saves.clock() if options.save else saves.clock_for_a_load()):
        return original(*args, **kwargs)
    try:
        manager = manager_in_place_of(original)
    except Exception as error:
        leave_to_framework(error, NO_ADAPTER)
        return original(*args, **kwargs)
    return manager(options)


def manager_in_place_of(chooser: Any) -> type:
    """Return our manager's class, or raise if this Bridge does not fit it."""
    need = Need(None, chooser.__name__, ("checkpoint_config",), closed=True, found=chooser)
    check("this Megatron Bridge", [need])
    return _our_manager()


def _our_manager() -> type:
    from nemo_plugin.bridge_needs import check_bridge

    check_bridge()
    from nemo_plugin.bridge import FastCheckpointManager

    return FastCheckpointManager
