"""Every difference between megatron-core's versions, and every private name of it that we use."""

import dataclasses
import functools
import importlib
import inspect
import io
import json
import re
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from torch.distributed.checkpoint import Metadata, SavePlan, WriteItem
from torch.distributed.checkpoint.metadata import MetadataIndex

from ..errors import DamagedCheckpointError, FastCkptError
from ..patching.fit import Need, check, names_in
from ..patching.patch import Hook, caller, patch
from ..patching.rebind import rebound
from ..util.notices import warn_once

OLDEST, NEWEST_TESTED = (0, 15, 3), (0, 21)

try:
    import megatron.core
except ModuleNotFoundError as error:
    raise FastCkptError(f"this needs megatron-core, which does not import: {error}") from error

_RELEASE = getattr(megatron.core, "__version__", "without a version")
FRAMEWORK = f"megatron-core {_RELEASE}"
VERSION = tuple(int(number) for number in re.findall(r"\d+", _RELEASE)[:3])


def unfit(cause: object) -> FastCkptError:
    return FastCkptError(f"fast-ckpt does not fit {FRAMEWORK} ({cause}); it supports 0.15.3 to 0.21")


if VERSION < OLDEST:
    raise unfit("too old")
if VERSION[:2] > NEWEST_TESTED:
    warn_once(f"{FRAMEWORK} is newer than any that this plugin was tested with")

try:
    from megatron.core import dist_checkpointing, msc_utils
    from megatron.core.dist_checkpointing import mapping, utils, validation
    from megatron.core.dist_checkpointing.core import CheckpointingConfig, CheckpointingException
    from megatron.core.dist_checkpointing.strategies import torch as stock
    from megatron.core.dist_checkpointing.strategies.fully_parallel import (
        FullyParallelLoadStrategyWrapper,
        FullyParallelSaveStrategyWrapper,
    )

    StockSaveStrategy: Any = stock.TorchDistSaveShardedStrategy
    StockLoadStrategy: Any = stock.TorchDistLoadShardedStrategy
    _SavePlanner, _LoadPlanner = stock.MCoreSavePlanner, stock.MCoreLoadPlanner
    _apply_distribution = FullyParallelSaveStrategyWrapper.apply_saving_parallelization
    stock_save, stock_load = (
        getattr(function, "stock_function", function)  # beneath the switch
        for function in (dist_checkpointing.serialization.save, dist_checkpointing.serialization.load)
    )
except (ImportError, AttributeError) as error:
    raise unfit(error) from error

__all__ = [
    "CheckpointingException",
    "FullyParallelLoadStrategyWrapper",
    "FullyParallelSaveStrategyWrapper",
    "dist_checkpointing",
    "mapping",
]

_NVRX_CORE = "nvidia_resiliency_ext.checkpointing.async_ckpt.core"
_OPTIONS_OF_OUR_WRITER = frozenset(
    {
        "common_strategy",
        "validate_access_integrity",
        "async_sharded_save",
        "preprocess_common_before_consistancy_check",
        "content_metadata",
        "async_strategy",
        "verify_integrity",
        "process_group",
    }
)


def _first_step_of_a_load() -> str:
    is_newer = hasattr(dist_checkpointing.serialization, "verify_checkpoint")
    return "verify_checkpoint" if is_newer else "verify_checkpoint_and_load_strategy"


def _needs() -> list[Need]:
    """What the functions below and the strategies look up only once a save or a load is under way."""
    serialization = dist_checkpointing.serialization
    call = ("sharded_state_dict", "checkpoint_dir", "sharded_strategy")
    steps = (_first_step_of_a_load(), "determine_global_metadata", "validate_integrity_and_strict_load")
    needs = [
        Need(serialization, "save", call, ("async_sharded_save",), found=stock_save),
        Need(serialization, "load", call, ("strict",), mentions=steps, rebinds=steps, found=stock_load),
        Need(serialization, "load_common_state_dict"),
        *names_in(stock, "TorchDistLoadShardedStrategy.load", "_get_filesystem_reader"),
        *names_in(stock, "checkpoint.load", "checkpoint.load_state_dict", "mcore_to_pyt_state_dict"),
        Need(validation, "validate_sharding_integrity", parameters=("common_state_dict",)),
        *names_in(validation, *steps[1:], "StrictHandling.requires_global_app_metadata"),
        *names_in(mapping, "ShardedBase", "ShardedTensor", "ShardedObject", "ShardedTensorFactory"),
        *names_in(mapping, "LocalNonpersistentObject", "is_main_replica"),
        *names_in(
            msc_utils, "MultiStorageClientFeature.is_enabled", "MultiStorageClientFeature.import_package"
        ),
        *names_in(
            "megatron.core.parallel_state",
            "is_initialized",
            "get_data_parallel_world_size",
            "get_expert_data_parallel_world_size",
        ),
    ]
    if hasattr(serialization, "verify_integrity_manifest"):
        needs += names_in(validation, "save_integrity_manifest", "verify_integrity_manifest")
    return needs


check(FRAMEWORK, _needs())


class Request(NamedTuple):
    """The fields of Megatron's and NVRx's `AsyncRequest`, whose queues take any such tuple."""

    async_fn: Callable[..., Any] | None
    async_fn_args: Sequence[Any]
    finalize_fns: list[Callable[[], Any]]
    async_fn_kwargs: dict[str, Any] = {}  # noqa: RUF012
    preload_fn: Callable[[], Any] | None = None
    is_frozen: bool = False
    call_idx: int = 0

    def add_finalize_fn(self, fn: Callable[[], Any]) -> None:
        if self.is_frozen:
            raise RuntimeError("cannot add a finalizer to a request that is scheduled")
        self.finalize_fns.append(fn)

    def freeze(self) -> "Request":
        return self._replace(is_frozen=True)

    def execute_finalize_fns(self, validate_matching_call_idx: bool = True) -> int:
        for finalize in self.finalize_fns:
            finalize()
        return self.call_idx

    def execute_sync(self) -> None:
        run_request_body(self)
        self.execute_finalize_fns()


def run_request_body(request: Any) -> None:
    arguments = list(request.async_fn_args)
    if request.preload_fn:
        arguments[1] = request.preload_fn()
    if request.async_fn:
        request.async_fn(*arguments, **(request.async_fn_kwargs or {}))


def stock_queue() -> Any:
    """A queue that can run stock's async requests, or None if neither Megatron nor NVRx has one."""
    for module in ("megatron.core.dist_checkpointing.strategies.async_utils", _NVRX_CORE):
        try:
            return importlib.import_module(module).AsyncCallsQueue(persistent=False)
        except ImportError:
            continue
    return None


@functools.cache
def save_options() -> frozenset[str]:
    """The parameters of `dist_checkpointing.save` that a caller of ours may set."""
    ours = {
        "sharded_state_dict",
        "checkpoint_dir",
        "sharded_strategy",
        "common_strategy",
        "async_sharded_save",
    }
    return frozenset(inspect.signature(dist_checkpointing.save).parameters) - ours


def unknown_option(options: dict[str, Any]) -> str | None:
    """An argument of `dist_checkpointing.save` that our writer would ignore, if one was given."""
    return next((name for name in options if name not in _OPTIONS_OF_OUR_WRITER), None)


def stock_async_options() -> dict[str, Any]:
    """0.17 to 0.19 default to NVRx even where it is not installed."""
    return {"async_strategy": "mcore"} if "async_strategy" in save_options() else {}


def special_option(strategy: Any) -> str | None:
    """The option, if a stock save strategy has one, that changes what it writes."""
    usual = {"backend": "torch_dist", "version": 1, "keep_only_main_replica": True, "separation_hint": None}
    return next((name for name, value in usual.items() if getattr(strategy, name, value) != value), None)


@functools.cache
def patch_loads(
    on_start: Callable[[Any, Any], None],
    serves: Callable[[Any], bool],
    read_common: Callable[[Any, Any], Any],
    validate_state: Callable[[Any], None],
) -> None:
    """Replace two slow steps of `dist_checkpointing.load`, where `serves(strategy)`. Others see no change.

    `on_start(strategy, arguments)` is called before any load reads anything.
    `read_common(strategy, directory)` may return None, to leave it to Megatron.
    """

    def validate_instead(strategy: Any, call: dict[str, Any]) -> tuple[None, list[Any]] | None:
        # Our validation falls back on one that spans the world, so a subgroup's stays with Megatron.
        if not serves(strategy) or call.get("process_group"):
            return None
        if validation.StrictHandling.requires_global_app_metadata(call["strict"]):
            return None
        validate_state(call["sharded_state_dict"])
        return None, []  # This leaves Megatron nothing to validate.

    def common_state(strategy: Any, call: dict[str, Any]) -> Any:
        return read_common(strategy, call["checkpoint_dir"]) if serves(strategy) else None

    _patch_step(_first_step_of_a_load(), on_start)
    _patch_step("determine_global_metadata", validate_instead)
    if common_state_is_in_dcp():
        _patch_step("load_common_state_dict", common_state)


def _patch_step(name: str, step: Callable[[Any, dict[str, Any]], Any]) -> None:
    """`step` gets the strategy and the locals of `load`. If it returns None, Megatron's own function runs."""

    def hook(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        frame = caller()
        result = step(frame.f_locals["sharded_strategy"], frame.f_locals) if _runs_stock_load(frame) else None
        return original(*args, **kwargs) if result is None else result

    patch(dist_checkpointing.serialization, name, hook)


def is_inside_stock_load() -> bool:
    return any(_runs_stock_load(frame) for frame, _ in traceback.walk_stack(inspect.currentframe()))


def _runs_stock_load(frame: FrameType) -> bool:
    return frame.f_code is inspect.unwrap(stock_load).__code__


def msc_client() -> Any:
    """Multi-Storage Client's package, if it is installed and Megatron was told to use it."""
    feature = msc_utils.MultiStorageClientFeature
    return feature.import_package() if feature.is_enabled() else None


def wrap_reader_choice(hook: Hook) -> None:
    """`hook(original, directory, ...)` gives the DCP reader, also in modules that have imported the name."""
    patch(stock, "_get_filesystem_reader", hook, everywhere=True, stacks=True)


def format_file_content() -> bytes:
    return json.dumps(dataclasses.asdict(CheckpointingConfig("torch_dist", 1))).encode()


def common_state_is_in_dcp() -> bool:
    """Rather than in `common.pt`. A source checkout's version number may run ahead of its features."""
    return hasattr(dist_checkpointing.serialization, "_legacy_common_state_exists")


def common_state_object(common: dict[str, Any], rank: int) -> Any:
    return mapping.ShardedObject("common_state", common, (1,), (0,), replica_id=rank)


def clean_content_metadata(content_metadata: Any) -> Any:
    """Drops a process group, which does not pickle."""
    return getattr(utils, "_clean_metadata_for_serialization", lambda same: same)(content_metadata)


def validate(shards: list[Any] | None, common: Any) -> None:
    """Collective, but raises on rank 0 alone. Either part may be None, on all ranks."""
    everywhere = [] if shards is None else validation.determine_global_metadata(shards)[1]
    validation.validate_sharding_integrity(everywhere, common_state_dict=common)


def distribute(wrapper: Any, shards: list[Any]) -> None:
    """Collective. Rewrites the replica ids so that the wrapper's group shares the writing."""
    wrapper.cached_distribution = None  # a stale one would drop new shards without a word
    _apply_distribution(wrapper, dict(enumerate(shards)))
    wrapper.cached_distribution = None


def write_integrity_manifest(directory: str) -> None:
    validation.save_integrity_manifest(directory)


def _save_planner(state: dict[str, Any]) -> Any:
    planner = _SavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(state)
    return planner


def plan_flattened(shards_by_key: dict[str, list[Any]]) -> SavePlan:
    """A plan with one item per shard, in order. 0.15 stores flattened ranges under a shape of their own."""
    return _save_planner(stock.mcore_to_pyt_state_dict(shards_by_key, False)).create_local_plan()


def with_items(plan: SavePlan, items: list[WriteItem]) -> SavePlan:
    return dataclasses.replace(plan, items=items)


def global_metadata(plans: list[SavePlan]) -> Metadata:
    return _save_planner({}).create_global_plan(plans)[1]


def unpickle_objects(key: str, content: bytes | memoryview) -> list[Any]:
    """Through the installed planner, so that it is exactly as strict as stock."""
    planner = _LoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.state_dict = {}
    planner.load_bytes(_BytesItem(MetadataIndex(key)), io.BytesIO(content))
    return planner.state_dict[key]


class _BytesItem(NamedTuple):
    dest_index: MetadataIndex


def load_with(read_common: Callable[[], Any], inspect_state: Callable[[Any], None]) -> Callable[..., Any]:
    """`dist_checkpointing.load`, with our common state, and showing us the state where it would validate."""

    def inspect_and_validate(state: Any, *args: Any, **kwargs: Any) -> Any:
        inspect_state(state)
        return validation.validate_integrity_and_strict_load(state, *args, **kwargs)

    replacements: dict[str, Any] = {"validate_integrity_and_strict_load": inspect_and_validate}
    if hasattr(dist_checkpointing.serialization, "verify_integrity_manifest"):
        replacements["verify_integrity_manifest"] = _verify_manifest
    if common_state_is_in_dcp():
        replacements["load_common_state_dict"] = lambda *args, **kwargs: read_common()
    return rebound(stock_load, **replacements)


def _verify_manifest(*args: Any, **kwargs: Any) -> None:
    """Megatron raises one error, on all ranks, for damage, an I/O error and a missing manifest."""
    try:
        validation.verify_integrity_manifest(*args, **kwargs)
    except CheckpointingException as error:
        if "hash mismatch" in str(error):
            raise DamagedCheckpointError(str(error)) from error
        raise
