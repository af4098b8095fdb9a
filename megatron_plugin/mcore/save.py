"""`FastSaveStrategy`: Megatron's `torch_dist` format through our writer."""

from typing import Any

from ..config import FastCkptConfig
from ..errors import ConfigError
from ..saving.serving import served_store
from ..util.paths import Location
from . import compat
from .checkpointer import MegatronCheckpointer
from .compat import mapping
from .shards import split


class FastSaveStrategy(compat.StockSaveStrategy):
    """A replacement for Megatron's `TorchDistSaveShardedStrategy`, also in the fully parallel wrapper.

    Keep one for the entire run, because it holds the plan, the threads and the memory. It notices when the
    state's structure changes. A failed save raises `SaveError` on every rank and commits nothing.

    `dist_checkpointing.save` takes it too, but prefer `save_and_time`. On Megatron's path nothing is timed,
    every save is validated, and `metadata.json` (before 0.19 also `common.pt`) is written in place. A
    wrapper with `do_cache_distribution=True` can't follow a change of structure there, which is an error.
    An async request in Megatron's or NVRx's queue is committed once all ranks have written, even if the
    queue never finalizes it.

    Args:
        config: The settings. By default they come from the environment.
        *stock_arguments: The positional arguments of Megatron's strategy.
        **stock_options: Its keyword arguments. Those for threads and caches do nothing. Another `backend`
            or `version`, `separation_hint` and `keep_only_main_replica=False` raise `ConfigError`.

    Example:
        strategy = FastSaveStrategy()
        save_and_time(sharded, "checkpoints/iter_100", step=100, strategy=strategy)
        strategy.close()
    """

    def __init__(
        self, config: FastCkptConfig | None = None, *stock_arguments: Any, **stock_options: Any
    ) -> None:
        """Also takes stock's arguments. Those for its threads and caches have no effect on our writer."""
        if isinstance(config, str):  # stock's first argument
            config, stock_arguments = None, (config, *stock_arguments)
        defaults = dict(list({"backend": "torch_dist", "version": 1}.items())[len(stock_arguments) :])
        # Megatron silently replaces a strategy that is not a subclass of its own.
        super().__init__(*stock_arguments, **defaults | stock_options)
        if name := compat.special_option(self):
            hint = "; set our backend in a FastCkptConfig" if name == "backend" else ""
            raise ConfigError(f"FastSaveStrategy can't honour {name}={getattr(self, name)!r}{hint}")
        self.config = config or FastCkptConfig()
        self._checkpointer = MegatronCheckpointer(self.config)
        self._checkpointer.is_asked_for = True

    def save(self, sharded_state_dict: dict[str, Any], checkpoint_dir: Location) -> None:
        if not (store := served_store(checkpoint_dir, self.config)):
            return super().save(sharded_state_dict, checkpoint_dir)
        self._checkpointer.save_shards(sharded_state_dict, store, asynchronous=False)

    def async_save(
        self, sharded_state_dict: dict[str, Any], checkpoint_dir: Location, *args: Any, **kwargs: Any
    ) -> Any:
        """Returns a request for Megatron's, NVRx's or our queue, once the state may change again."""
        if not (store := served_store(checkpoint_dir, self.config)):
            return super().async_save(sharded_state_dict, checkpoint_dir, *args, **kwargs)
        return self._checkpointer.save_shards(sharded_state_dict, store, asynchronous=True)

    def prepare(self, sharded_state_dict: dict[str, Any]) -> None:
        """Get the memory for an async save of this state ready in the background. Not collective."""
        mine = [s.data for s in split(sharded_state_dict)[0].tensors if mapping.is_main_replica(s.replica_id)]
        nbytes = sum(tensor.numel() * tensor.dtype.itemsize + 1024 for tensor in mine)
        self._checkpointer.reserve(nbytes, pinned=not all(tensor.is_cpu for tensor in mine))

    def release(self) -> None:
        """Give back the staging memory. A save in flight keeps its part until it is written."""
        self._checkpointer.release()

    def close(self, abort: bool = False) -> None:
        """Finish the saves in flight (collective), or with `abort` cancel them. Then drop plan and memory."""
        self._checkpointer.close(abort)
