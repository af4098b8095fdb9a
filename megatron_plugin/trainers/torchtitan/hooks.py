"""Every patch of torchtitan's `CheckpointManager`, other than the switch's of `save` and `load`."""

import functools
from typing import Any

from ...patching.fit import NO_ADAPTER, leave_to_framework
from ...patching.patch import patch
from ...saving.serving import served_store
from ...timing.clock import Clock
from ...util.paths import is_url
from .needs import check_torchtitan

_ADAPTER = "_fast_ckpt_adapter"
# Each goes to the adapter's method of the same name, without the underscore.
_HOOKED = ("dcp_save", "_purge_stale_checkpoints", "_create_checkpoint_id", "_load_checkpoint", "_close")


def adapter_of(manager: Any, clock: Clock) -> Any:
    """Return the manager's `TitanAdapter`, which the first call attaches. None leaves it to torchtitan."""
    if _ADAPTER not in vars(manager):
        setattr(manager, _ADAPTER, None)
        try:
            setattr(manager, _ADAPTER, _attach(manager, clock))
        except Exception as error:
            leave_to_framework(error, NO_ADAPTER)
    return getattr(manager, _ADAPTER)


def _attach(manager: Any, clock: Clock) -> Any:
    manager_class = check_torchtitan(manager)
    if is_url(manager.folder) and not served_store(manager.folder, clock.config):
        return None
    from .adapter import TitanAdapter

    for name in _HOOKED:
        patch(manager_class, name, functools.partial(_to_adapter, name.lstrip("_")))
    return TitanAdapter(manager, clock)


def _to_adapter(name: str, original: Any, manager: Any, /, *args: Any, **kwargs: Any) -> Any:
    if adapter := getattr(manager, _ADAPTER, None):
        return getattr(adapter, name)(original, manager, *args, **kwargs)
    return original(manager, *args, **kwargs)
