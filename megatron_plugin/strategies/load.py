"""`FastLoadStrategy`: a parallel load that checks every shard's CRC."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from torch.distributed.checkpoint import CheckpointException

from ..config import FastCkptConfig
from ..engine.read_job import ReadJob, Request
from ..engine.resources import shared_resources
from ..errors import DamagedCheckpointError, FastCkptError, LoadError, printable
from ..format import tensors
from ..format.archive import in_memory
from ..format.index import Chunk, Extent, Index, parse_abridged, parse_index
from ..format.metadata import METADATA
from ..format.names import COMMON_FILE, COMMON_KEY
from ..format.unpickle import gc_paused
from ..paths import Location
from ..ranks import Ranks, attempt, on_every_rank
from ..runs.replacing import Began, replaced
from ..stores import Store, store_at
from ..threads import in_thread
from . import compat
from .bucket_access import open_core
from .compat import mapping
from .dcp_reader import FastReader
from .megatron_plan import stored_shape
from .serving import served_store
from .shards import Shards, split
from .stock_errors import like_stock
from .validation import validate


@dataclasses.dataclass
class _Opened:
    path: str
    index: Index
    common: memoryview | None  # checked, if it is stored with the shards
    began: Began
    ranks: Ranks | None = None  # that load it together


class FastLoadStrategy(compat.StockLoadStrategy):
    """A drop-in for `TorchDistLoadShardedStrategy`, for checkpoints written by us or by stock.

    Damage raises `DamagedCheckpointError`, naming file and tensor; the targets then hold a mix of old
    and new values. With `collective=True` all ranks must load together, and all raise if one fails.
    """

    def __init__(
        self, config: FastCkptConfig | None = None, *, collective: bool = False, **stock_options: Any
    ) -> None:
        super().__init__(**stock_options)
        self.cache_metadata = False  # which would need NVRx, for a reader that we replace
        compat.before_each_load(_note_start)
        compat.shorten_loads(_is_ours, _common_state_for, _validate)
        self._began: Began | None = None
        self.config = config or FastCkptConfig()
        open_core(self.config)
        self.nbytes = 0  # read by this rank so far
        self._collective = collective
        self._opened: _Opened | None = None  # during `load_checked`, which may call `load` twice

    def load(self, sharded_state_dict: dict[str, Any], checkpoint_dir: Any, *args: Any, **kwargs: Any) -> Any:
        if not (store := served_store(checkpoint_dir, self.config)):
            return super().load(sharded_state_dict, checkpoint_dir, *args, **kwargs)
        opened = self._opened if self._opened and self._opened.path == store.path else None
        ranks = opened.ranks if opened else self._ranks(kwargs.get("process_group"))
        began = opened.began if opened else self._began if compat.is_inside_stock_load() else None
        with like_stock(KeyError, compat.CheckpointingException), gc_paused():
            shards = split(sharded_state_dict)[0]
            opened, error = attempt(lambda: opened or _open(store, began))
            is_unusual = bool(opened and opened.index.transformed) or not _all_plain(shards)
            mark = opened.began.mark if opened else 0
            any_unusual, highest, negated_lowest = _agree(ranks, error, store, is_unusual, mark, -mark)
            assert opened
            if highest != -negated_lowest:
                raise on_every_rank(replaced(store.path))
            if any_unusual:
                load = functools.partial(
                    self._load_as_stock, sharded_state_dict, checkpoint_dir, *args, **kwargs
                )
            else:
                load = functools.partial(self._load_directly, sharded_state_dict, shards, opened.index, store)
            loaded, error = attempt(functools.partial(opened.began.unless_replaced, load))
            _agree(ranks, error, store)
        return loaded

    def _ranks(self, group: Any) -> Ranks | None:
        return Ranks(group) if self._collective else None

    def _load_as_stock(self, state: dict[str, Any], directory: Any, *args: Any, **kwargs: Any) -> Any:
        """Stock's planner knows fp8 targets and flattened ranges. The bytes still come through our reader."""
        reader = FastReader(directory, self.config)
        try:
            return compat.stock_load_with(reader)(self, state, directory, *args, **kwargs)
        except CheckpointException as failure:
            causes = [cause for cause, _ in failure.failures.values()]
            ours = next((cause for cause in causes if isinstance(cause, FastCkptError)), None)
            raise ours or LoadError(f"loading {directory} failed: {causes[0]!r}") from failure
        finally:
            self.nbytes += reader.nbytes

    def _load_directly(self, state: dict[str, Any], shards: Shards, index: Index, store: Store) -> Any:
        directory = store.path
        requests: dict[Extent, Request] = {}
        for shard in shards.tensors:
            _request_tensor(shard, index, requests, directory)
        objects: dict[str, list[Any]] = {}

        def unpickle(key: str, content: memoryview) -> None:
            objects[key] = compat.unpickle_objects(key, content)

        for key in {shard.unique_key for shard in shards.objects}:
            if key not in index.objects:
                raise compat.CheckpointingException(
                    printable(f"the object {key} is not in the checkpoint {directory}")
                )
            requests[index.objects[key]] = Request(
                key, index.objects[key], None, deliver=functools.partial(unpickle, key)
            )

        shared = not all(mapping.is_main_replica(shard.replica_id) for shard in shards.tensors)
        job = ReadJob(shared_resources(self.config), store, shared=shared)
        job.run(list(requests.values()))
        self.nbytes += job.nbytes
        return _loaded(state, objects)


def load_checked(state: dict[str, Any], directory: Location, given: Any, **options: Any) -> Any:
    """`dist_checkpointing.load`, but it reads `.metadata` once, and checks the common state before using it.

    `given` is a `FastLoadStrategy`, bare or in the fully parallel wrapper.
    """
    strategy: FastLoadStrategy = getattr(given, "base_strategy", given)
    if not (store := served_store(directory, strategy.config)):
        return compat.stock_load(state, directory, given, **options)
    # Our validation falls back on one that spans the world, so a subgroup's stays with Megatron.
    validating = options.get("validate_access_integrity", True) and options.get("process_group") is None
    if validating:
        options["validate_access_integrity"] = False

    def check(expanded: dict[str, Any]) -> None:
        if validating:
            _validate(expanded)

    with gc_paused():
        ranks = strategy._ranks(options.get("process_group"))
        opened, error = attempt(lambda: _open(store))
        _agree(ranks, error, store)
        assert opened
        strategy._opened = dataclasses.replace(opened, ranks=ranks)
        try:
            load = compat.load_with(lambda: _common_state(store.path, opened.common), check)
            return load(state, directory, given, **options)
        finally:
            strategy._opened = None


def load_common_state(directory: Location, config: FastCkptConfig) -> Any:
    """`dist_checkpointing.load_common_state_dict`, checked, and without building all of `.metadata`."""
    store = store_at(directory, config.timeout)
    return _common_state(str(directory), _only_common(store) if store else None)


def _is_ours(given: Any) -> bool:
    return isinstance(getattr(given, "base_strategy", given), FastLoadStrategy)


def _validate(expanded: dict[str, Any]) -> None:
    with gc_paused():
        shards = split(expanded)[0]
        validate(shards.tensors + shards.objects, Ranks())


def _common_state_for(given: Any, directory: Location) -> Any:
    """None also after an error, which recurs where all ranks hear of it."""
    store = served_store(directory, getattr(given, "base_strategy", given).config)
    content = attempt(lambda: _only_common(store) if store else None)[0]
    return None if content is None else _common_state(str(directory), content)


def _agree(ranks: Ranks | None, error: Exception | None, store: Store, *values: int) -> list[int]:
    if ranks:
        return ranks.agree(error, *values, doing=f"loading {store.path}", raises=LoadError)
    if error:
        raise error
    return list(values)


def _common_state(directory: str, content: memoryview | None) -> Any:
    if content is None:
        return compat.dist_checkpointing.serialization.load_common_state_dict(directory)
    return compat.unpickle_objects(COMMON_KEY, content)[0]


def _note_start(given: Any, directory: Location) -> None:
    strategy = getattr(given, "base_strategy", given)
    if isinstance(strategy, FastLoadStrategy) and not strategy._opened:
        store = store_at(directory, strategy.config.timeout)
        # An error recurs where all ranks hear of it.
        strategy._began = attempt(lambda: Began(store) if store else None)[0]


def _open(store: Store, began: Began | None = None) -> _Opened:
    began = began or Began(store)
    return _Opened(store.path, *began.unless_replaced(lambda: _index_and_common(store, parse_index)), began)


def _only_common(store: Store) -> memoryview | None:
    return Began(store).unless_replaced(lambda: _index_and_common(store, parse_abridged))[1]


def _index_and_common(store: Store, parse: Callable[[bytes, str], Index]) -> tuple[Index, memoryview | None]:
    looking = in_thread(lambda: store.exists(COMMON_FILE))
    index = parse(store.read_metadata(), store.path_of(METADATA))
    has_file = looking.result()
    extent = None if has_file else index.objects.get(COMMON_KEY)
    if not has_file and not (extent and not extent.transformed):
        return index, None
    name = extent.file if extent else COMMON_FILE
    try:
        with contextlib.closing(store.open(name)) as file:
            content = file.read(extent.offset, extent.length) if extent else file.read(0, file.size)
        in_memory(content).check()
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(
            f"the common state in {store.path_of(name)} is damaged: {error}"
        ) from error
    return index, content if extent else None


def _all_plain(shards: Shards) -> bool:
    kinds = {(type(s.data), s.dtype): s.data for s in shards.tensors if s.data is not None}
    return all(tensors.kind_of(data) is tensors.Kind.PLAIN for data in kinds.values()) and all(
        shard.flattened_range is None for shard in shards.tensors
    )


def _request_tensor(shard: Any, index: Index, requests: dict[Extent, Request], directory: str) -> None:
    entry = index.tensors.get(shard.key)
    if not entry:
        raise KeyError(f"{shard.key} from model not in the checkpoint {directory}")
    if entry.shape != tuple(shard.global_shape) and not shard.allow_shape_mismatch:
        raise compat.CheckpointingException(
            f"Global shape mismatch for loaded ({entry.shape}) and expected ({shard.global_shape}) tensor "
            f"for key {printable(shard.key)}"
        )
    if shard.data is None:
        shard.init_data("cpu")
    target = shard.data = shard.data.detach()
    if target.is_meta:
        raise LoadError(f"{shard.key} is on the meta device, so there is nothing to load it into")
    if shard.allow_shape_mismatch:
        target.zero_()
    wanted = (tuple(shard.global_offset), stored_shape(shard))
    if target.shape != wanted[1]:
        target = target.view(wanted[1])

    matches: list[tuple[Chunk, tuple[int, ...] | None]]
    exact = entry.chunks.get(wanted[0])
    if exact and exact.sizes == wanted[1]:
        if exact.extent not in requests:
            requests[exact.extent] = Request(shard.key, exact.extent, exact.sizes, [(target, None)])
            return
        matches = [(exact, None)]
    else:
        shared = [
            (chunk, box) for chunk in entry.chunks.values() if (box := tensors.overlap(wanted, chunk[:2]))
        ]
        if sum(math.prod(box[1]) for _, box in shared) != target.numel() and not shard.allow_shape_mismatch:
            raise LoadError(f"the checkpoint {directory} holds only a part of {shard.key} at {wanted[0]}")
        matches = [
            (chunk, tuple(a - b for a, b in zip(wanted[0], chunk.offsets, strict=True)))
            for chunk, _ in shared
        ]
    for chunk, origin in matches:
        request = requests.get(chunk.extent) or requests.setdefault(
            chunk.extent, Request(shard.key, chunk.extent, chunk.sizes)
        )
        if request.key != shard.key:
            raise DamagedCheckpointError(
                f"{directory}/.metadata gives {request.key} and {shard.key} the same bytes"
            )
        request.targets.append((target, origin))


def _loaded(node: Any, objects: dict[str, list[Any]]) -> Any:
    if type(node) is mapping.ShardedTensor:
        return node.data
    if isinstance(node, dict):
        return {key: _loaded(value, objects) for key, value in node.items()}
    if isinstance(node, list):
        return [_loaded(value, objects) for value in node]
    if isinstance(node, mapping.ShardedObject):
        values = objects[node.unique_key]
        return values.pop(0) if len(values) > 1 else values[0]
    return node.data
