"""Says so when a trainer saves by a way that the switch does not reach."""

from typing import Any

from ..patching import switch_state
from ..patching.fit import NO_ADAPTER
from ..timing.clock import timing_now
from ..util.notices import warn_once


def say_so(original: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for a trainer's method that saves. In some of its modes it does come through DCP."""
    if timing_now():
        return original(trainer, *args, **kwargs)
    was_used, switch_state.used = switch_state.used, False
    try:
        result = original(trainer, *args, **kwargs)
        if not switch_state.used:
            warn_once(
                f"the switch does not reach the saves of {original.__module__}.{original.__qualname__}, "
                "so they are not faster, verified or timed",
                key=NO_ADAPTER,  # one line, also for a trainer that runs on another, or whose adapter is off
            )
        return result
    finally:
        switch_state.used |= was_used
