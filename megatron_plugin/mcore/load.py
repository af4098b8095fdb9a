"""`FastLoadStrategy`: a parallel load that checks every shard's CRC."""

import contextlib
import dataclasses
import functools
import math
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint import CheckpointException

from ..config import FastCkptConfig
from ..dcp.reader import FastReader
from ..dcp.stock_errors import like_stock
from ..distributed.ranks import Ranks, attempt, on_every_rank
from ..engine import read_order
from ..engine.read_job import ReadJob
from ..engine.reader import Request
from ..engine.resources import shared_resources
from ..errors import DamagedCheckpointError, FastCkptError, LoadError, printable
from ..format import tensors
from ..format.archive import in_memory
from ..format.index import Extent, Index, parse_abridged, parse_index
from ..format.metadata import METADATA
from ..format.names import COMMON_FILE, COMMON_KEY
from ..format.unpickle import gc_paused
from ..runs.replacing import ReplacementGuard, replaced
from ..saving.serving import served_store
from ..stores import Store, store_at
from ..util.paths import Location
from ..util.threads import in_thread
from . import compat
from .bucket_access import open_core
from .compat import mapping
from .load_requests import in_stocks_order, load_through
from .plan import stored_shape
from .shards import Shards, split
from .validation import validate


@dataclasses.dataclass
class _Opened:
    path: str
    index: Index
    common: memoryview | None  # checked, if it is stored with the shards
    began: ReplacementGuard
    ranks: Ranks | None = None  # that load it together


class _Call(threading.local):
    """What `FastLoadStrategy.load` gets from the calls around it. Threads may share a strategy."""

    began: ReplacementGuard | None = None  # as `dist_checkpointing.load` started
    opened: _Opened | None = None  # during `load_checked`, which may call `load` twice


_call = _Call()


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
        compat.patch_loads(_note_start, _is_ours, _common_state_for, _validate)
        self.config = config or FastCkptConfig()
        open_core(self.config)
        self.nbytes = 0  # read by this rank so far
        self._collective = collective

    def load(self, sharded_state_dict: dict[str, Any], checkpoint_dir: Any, *args: Any, **kwargs: Any) -> Any:
        if not (store := served_store(checkpoint_dir, self.config)):
            return super().load(sharded_state_dict, checkpoint_dir, *args, **kwargs)
        opened = _call.opened if _call.opened and _call.opened.path == store.path else None
        ranks = opened.ranks if opened else self._ranks(kwargs.get("process_group"))
        is_announced = _call.began and _call.began.path == store.path and compat.is_inside_stock_load()
        began = _call.began if is_announced else None
        with like_stock(KeyError, compat.CheckpointingException), gc_paused():
            shards = split(sharded_state_dict)[0]
            opened, error = attempt(lambda: opened or _open(store, began))
            misfits = _misfits(shards, opened.index, store.path) if opened else {}
            is_unusual = bool(misfits or (opened and opened.index.transformed)) or not _all_plain(shards)
            mark = opened.began.mark if opened else 0
            any_unusual, highest, negated_lowest = _agree(ranks, error, store, is_unusual, mark, -mark)
            assert opened
            if highest != -negated_lowest:
                raise on_every_rank(replaced(store.path))
            if any_unusual:
                load = functools.partial(
                    self._load_as_stock, misfits, sharded_state_dict, checkpoint_dir, *args, **kwargs
                )
            else:
                load = functools.partial(self._load_directly, sharded_state_dict, shards, opened.index, store)
            loaded, error = attempt(functools.partial(opened.began.unless_replaced, load))
            _agree(ranks, error, store)
        return loaded

    def _ranks(self, group: Any) -> Ranks | None:
        return Ranks(group) if self._collective else None

    def _load_as_stock(
        self, misfits: dict[str, Exception], state: dict[str, Any], directory: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Stock's planner knows fp8 targets and flattened ranges, and judges what the checkpoint lacks.

        Some trainers patch it to skip that. The bytes still come through our reader.
        """
        if misfits and not torch.distributed.is_initialized():  # Stock can't be asked then.
            raise next(iter(misfits.values()))
        reader = FastReader(directory, self.config)
        try:
            return load_through(reader, self, state, directory, *args, **kwargs)
        except CheckpointException as failure:
            cause = next(iter(failure.failures.values()))[0]
            raise _explained(cause, misfits, directory) from failure
        finally:
            self.nbytes += reader.nbytes

    def _load_directly(self, state: dict[str, Any], shards: Shards, index: Index, store: Store) -> Any:
        by_shard = [_tensor_reads(shard, index, store.path) for shard in shards.tensors]
        reads = [read for some in by_shard for read in some]
        _check_distinct(reads, store.path)
        objects: dict[str, list[Any]] = {}

        def unpickle(key: str, content: memoryview) -> None:
            objects[key] = compat.unpickle_objects(key, content)

        for key in dict.fromkeys(shard.unique_key for shard in shards.objects):
            reads.append(Request(key, index.objects[key], None, deliver=functools.partial(unpickle, key)))
        if conflicting := read_order.conflicts(reads):
            of_tensors = list(zip(shards.tensors, by_shard, strict=True))
            reads = in_stocks_order(reads, of_tensors, conflicting, state, index)

        shared = not all(mapping.is_main_replica(shard.replica_id) for shard in shards.tensors)
        job = ReadJob(shared_resources(self.config), store, shared=shared)
        read_order.run(job, reads, conflicting)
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
        _call.opened = dataclasses.replace(opened, ranks=ranks)
        try:
            load = compat.load_with(lambda: _common_state(store.path, opened.common), check)
            return load(state, directory, given, **options)
        finally:
            _call.opened = None


def load_in_place_of(
    given: Any, ours: FastLoadStrategy, state: dict[str, Any], directory: Location, **options: Any
) -> tuple[Any, int]:
    """Load with `ours` where the caller gave a stock strategy. Returns the state and this rank's bytes.

    A fully parallel wrapper around the stock strategy stays in use.
    """
    base, before = getattr(given, "base_strategy", given), ours.nbytes
    ours.stream_ckpt_dequant = getattr(base, "stream_ckpt_dequant", False)
    if base is given:
        return load_checked(state, directory, ours, **options), ours.nbytes - before
    given.base_strategy = ours
    try:
        return load_checked(state, directory, given, **options), ours.nbytes - before
    finally:
        given.base_strategy = base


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
    _call.began = None
    if isinstance(strategy, FastLoadStrategy) and not _call.opened:
        store = store_at(directory, strategy.config.timeout)
        # An error recurs where all ranks hear of it.
        _call.began = attempt(lambda: ReplacementGuard(store) if store else None)[0]


def _open(store: Store, began: ReplacementGuard | None = None) -> _Opened:
    began = began or ReplacementGuard(store)
    return _Opened(store.path, *began.unless_replaced(lambda: _index_and_common(store, parse_index)), began)


def _only_common(store: Store) -> memoryview | None:
    return ReplacementGuard(store).unless_replaced(lambda: _index_and_common(store, parse_abridged))[1]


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


def _misfits(shards: Shards, index: Index, directory: str) -> dict[str, Exception]:
    """Each key that the checkpoint lacks or has in another shape, with the error if stock refuses that."""
    errors: dict[str, Exception] = {}
    for shard in shards.tensors:
        if not (entry := index.tensors.get(shard.key)):
            errors[shard.key] = KeyError(f"{shard.key} from model not in the checkpoint {directory}")
        elif entry.shape != tuple(shard.global_shape) and not shard.allow_shape_mismatch:
            errors[shard.key] = compat.CheckpointingException(
                f"Global shape mismatch for loaded ({entry.shape}) and expected ({shard.global_shape}) "
                f"tensor for key {printable(shard.key)}"
            )
    for shard in shards.objects:
        if (key := shard.unique_key) not in index.objects:
            text = printable(f"the object {key} is not in the checkpoint {directory}")
            errors[key] = compat.CheckpointingException(text)
    return errors


def _explained(cause: BaseException, misfits: dict[str, Exception], directory: Any) -> Exception:
    """Stock's own error for a missing key lists every key of the checkpoint, and names no path."""
    if isinstance(cause, FastCkptError):
        return cause
    words = str(cause.args[0]).removesuffix(".").split() if cause.args else []
    refused = (misfits[word] for word in words if word in misfits)
    return next(refused, LoadError(f"loading {directory} failed: {cause!r}"))


def _tensor_reads(shard: Any, index: Index, directory: str) -> list[Request]:
    """One for each stored chunk that holds a part of the shard."""
    if shard.data is None:
        shard.init_data("cpu")
    if type(target := shard.data) is not torch.Tensor or target.requires_grad:
        target = shard.data = target.detach()
    if target.is_meta:
        raise LoadError(f"{shard.key} is on the meta device, so there is nothing to load it into")
    if shard.allow_shape_mismatch:
        target.zero_()
    wanted = (tuple(shard.global_offset), stored_shape(shard))
    if target.shape != wanted[1]:
        target = target.view(wanted[1])

    chunks = index.tensors[shard.key].chunks
    if (exact := chunks.get(wanted[0])) and exact.sizes == wanted[1]:
        return [Request(shard.key, exact.extent, exact.sizes, [(target, None)])]
    parts = [(chunk, box) for chunk in chunks.values() if (box := tensors.overlap(wanted, chunk[:2]))]
    if sum(math.prod(box[1]) for _, box in parts) != target.numel() and not shard.allow_shape_mismatch:
        raise LoadError(f"the checkpoint {directory} holds only a part of {shard.key} at {wanted[0]}")
    reads = []
    for chunk, box in parts:
        origin = None if box == chunk[:2] else tuple(map(operator.sub, box[0], chunk.offsets))
        part = tensors.narrow(target, box, wanted[0])
        reads.append(Request(shard.key, chunk.extent, chunk.sizes, [(part, origin)]))
    return reads


def _check_distinct(reads: list[Request], directory: str) -> None:
    keys: dict[Extent, str] = {}
    for read in reads:
        if (key := keys.setdefault(read.extent, read.key)) != read.key:
            raise DamagedCheckpointError(f"{directory}/.metadata gives {key} and {read.key} the same bytes")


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
