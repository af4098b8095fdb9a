"""Stand-ins for `dist_checkpointing.save` and `load`. Each gets Megatron's own as `original`."""

from typing import Any

from ..distributed.ranks import Ranks
from ..format.metadata import METADATA
from ..mcore import compat
from ..mcore.checkpointer import MegatronCheckpointer
from ..mcore.load import FastLoadStrategy, load_checked, load_in_place_of
from ..mcore.save import FastSaveStrategy
from ..patching.arguments import by_name
from ..stores import store_at
from . import saves

_TORCH_DIST = (None, ("torch_dist", 1))


@saves.per_thread
def _checkpointer() -> MegatronCheckpointer:
    return MegatronCheckpointer(saves.clock().config, saves.clock())


def save(original: Any, *args: Any, **kwargs: Any) -> Any:
    if saves.is_an_adapters():
        return original(*args, **kwargs)
    state, directory, strategy, options = _arguments(original, args, kwargs)
    base = _base(strategy, compat.FullyParallelSaveStrategyWrapper)
    is_stock = base in _TORCH_DIST or (
        type(base) is compat.StockSaveStrategy and not compat.special_option(base)
    )
    with saves.timing(directory, Ranks()) as timed:
        if unknown := compat.unknown_option(options):
            saves.leave_alone(f"a save with the argument {unknown}")
            request = original(*args, **kwargs)
        elif type(base) is FastSaveStrategy:
            request = base._checkpointer.save(state, directory, strategy, **options)
        elif is_stock and options.get("common_strategy") is None:
            request = _checkpointer().save(state, directory, strategy, **options)
        else:
            saves.leave_alone(f"the strategy {type(base).__name__}")
            request = original(*args, **kwargs)
        if request:
            timed.conclude_with(request)
        return request


def load(original: Any, *args: Any, **kwargs: Any) -> Any:
    state, directory, strategy, options = _arguments(original, args, kwargs)
    base = _base(strategy, compat.FullyParallelLoadStrategyWrapper)
    if type(base) is FastLoadStrategy:
        return load_checked(state, directory, strategy, **options)
    if not (base in _TORCH_DIST or type(base) is compat.StockLoadStrategy) or options.get("common_strategy"):
        saves.leave_alone(f"the strategy {type(base).__name__}")
        return original(*args, **kwargs)
    clock = saves.clock_for_a_load()
    store = clock and store_at(directory, clock.config.timeout)
    if not clock or (store and not store.exists(METADATA)):  # another format, or Megatron's own error
        return original(*args, **kwargs)

    # Without validation, Megatron lets a rank load by itself.
    collective = options.get("validate_access_integrity", True)
    with saves.timing_a_load(directory, Ranks(options.get("process_group")) if collective else None) as read:
        ours = FastLoadStrategy(clock.config, collective=collective)
        loaded, nbytes = load_in_place_of(strategy, ours, state, directory, **options)
        read.append(nbytes)
    return loaded


def _arguments(original: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any, dict[str, Any]]:
    given = by_name(original, args, kwargs)
    return (
        given.pop("sharded_state_dict"),
        given.pop("checkpoint_dir"),
        given.pop("sharded_strategy", None),
        given,
    )


def _base(strategy: Any, wrapper: Any) -> Any:
    return strategy.base_strategy if type(strategy) is wrapper else strategy
