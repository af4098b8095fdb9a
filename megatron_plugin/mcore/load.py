"""`FastLoadStrategy`: a parallel load that checks every shard's CRC."""

import functools
import math
import operator
import threading
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import CheckpointException

from ..config import FastCkptConfig
from ..dcp.index_parts import Wishes
from ..dcp.reader import FastReader
from ..dcp.source import Source
from ..dcp.stock_errors import like_stock
from ..distributed.pickles import in_pieces
from ..distributed.ranks import Ranks, attempt, on_every_rank
from ..engine import read_order
from ..engine.reader import Request
from ..errors import DamagedCheckpointError, FastCkptError, LoadError, printable
from ..format import tensors
from ..format.index import Extent, Index, parse_index
from ..format.metadata import METADATA
from ..format.names import COMMON_FILE, COMMON_KEY
from ..format.unpickle import gc_paused
from ..runs.replacing import ReplacementGuard, replaced
from ..saving.serving import served_store
from ..stores import Store, store_at
from ..util.paths import Location
from . import compat
from .bucket_access import open_core
from .common_state import read_common, read_only_common
from .compat import mapping
from .load_requests import in_stocks_order, load_through
from .plan import stored_shape
from .shards import Shards, split
from .validation import validate


class _Opened(NamedTuple):
    source: Source
    whole_index: Index | None  # None if it is so large that each rank asks for its part


class _Call(threading.local):
    """What `FastLoadStrategy.load` gets from the calls around it. Threads may share a strategy."""

    began: ReplacementGuard | None = None  # as `dist_checkpointing.load` started
    ranks: Ranks | None = None  # that make that call together
    opened: _Opened | None = None  # during `load_checked`, which may call `load` twice


_call = _Call()


class FastLoadStrategy(compat.StockLoadStrategy):
    """A replacement for Megatron's `TorchDistLoadShardedStrategy` that checks each shard's CRC.

    It also reads checkpoints that Megatron wrote. Damage raises `DamagedCheckpointError`, which names the
    file and the tensor. The targets then hold a mix of old and new values.

    Args:
        config: The settings. By default they come from the environment.
        collective: All ranks load together, and all raise if one fails. Replicas on several nodes then
            share the reading, as they do in any load that Megatron validates.
        **stock_options: The arguments of Megatron's strategy.

    Example:
        state = dist_checkpointing.load(sharded, "checkpoints/iter_100", FastLoadStrategy())
    """

    def __init__(
        self, config: FastCkptConfig | None = None, *, collective: bool = False, **stock_options: Any
    ) -> None:
        super().__init__(**stock_options)
        self.cache_metadata = False  # which would need NVRx, for a reader that we replace
        compat.patch_loads(_note_start, _is_ours, _common_state_for, _validate)
        self.config = config or FastCkptConfig()
        open_core(self.config)
        self.nbytes = 0  # read from storage by this rank so far
        self._collective = collective

    def load(self, sharded_state_dict: dict[str, Any], checkpoint_dir: Any, *args: Any, **kwargs: Any) -> Any:
        if not (store := served_store(checkpoint_dir, self.config)):
            return super().load(sharded_state_dict, checkpoint_dir, *args, **kwargs)
        with like_stock(KeyError, compat.CheckpointingException), gc_paused():
            source, index = self._open(store, kwargs.get("process_group"))
            shards = split(sharded_state_dict)[0]
            index = index or source.index_part(_wishes(shards))
            misfits = _misfits(shards, index, store.path)
            is_unusual = bool(misfits or index.transformed) or not _all_plain(shards)
            mark = source.began.mark if self._collective else 0
            any_unusual, highest, negated_lowest = source.agree(None, is_unusual, mark, -mark)
            if highest != -negated_lowest:
                raise on_every_rank(replaced(store.path))
            if not any_unusual:
                return self._load_directly(sharded_state_dict, shards, index, source)
            load = functools.partial(
                self._load_as_stock, misfits, sharded_state_dict, checkpoint_dir, *args, **kwargs
            )
            return source.on_each(lambda: source.began.unless_replaced(load))

    def _open(self, store: Store, group: Any) -> _Opened:
        if _call.opened and _call.opened.source.store.path == store.path:
            return _call.opened
        is_inside = compat.is_inside_stock_load()
        began = _call.began if is_inside and _call.began and _call.began.path == store.path else None
        source = Source(store, (_call.ranks if is_inside else None) or self._ranks(group), began)
        if is_inside and compat.common_state_is_in_dcp():  # Megatron has got the common state from us by now.
            return _Opened(source, _index(source))
        return _open(source)[0]

    def _ranks(self, group: Any, is_validated: bool = False) -> Ranks | None:
        """Megatron's validation is collective, so a load that has it is made by all ranks."""
        ranks = Ranks(group)
        return ranks if self._collective or (is_validated and ranks.size > 1) else None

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

    def _load_directly(self, state: dict[str, Any], shards: Shards, index: Index, source: Source) -> Any:
        objects, directory = dict[str, list[Any]](), source.store.path

        def unpickle(key: str, content: memoryview) -> None:
            objects[key] = compat.unpickle_objects(key, content)

        def make_reads() -> tuple[list[Request], list[list[Request]]]:
            by_shard = [_tensor_reads(shard, index, directory) for shard in shards.tensors]
            reads = [read for some in by_shard for read in some]
            _check_distinct(reads, directory)
            for key in dict.fromkeys(shard.unique_key for shard in shards.objects):
                reads.append(Request(key, index.objects[key], None, deliver=functools.partial(unpickle, key)))
            if conflicting := read_order.conflicts(reads):
                of_tensors = list(zip(shards.tensors, by_shard, strict=True))
                reads = in_stocks_order(reads, of_tensors, conflicting, state, index)
            return reads, conflicting

        shared = not all(mapping.is_main_replica(shard.replica_id) for shard in shards.tensors)
        self.nbytes += source.read(self.config, make_reads, shared=shared)
        return _loaded(state, objects)


def load_checked(state: dict[str, Any], directory: Location, given: Any, **options: Any) -> Any:
    """`dist_checkpointing.load`, but it reads `.metadata` once, and checks the common state before using it.

    `given` is a `FastLoadStrategy`, bare or in the fully parallel wrapper.
    """
    strategy: FastLoadStrategy = getattr(given, "base_strategy", given)
    if not (store := served_store(directory, strategy.config)):
        return compat.stock_load(state, directory, given, **options)
    # Our validation falls back on one that spans the world, so a subgroup's stays with Megatron.
    is_validated = options.get("validate_access_integrity", True)
    validating = is_validated and options.get("process_group") is None
    if validating:
        options["validate_access_integrity"] = False

    def check(expanded: dict[str, Any]) -> None:
        if validating:
            _validate(expanded)

    with gc_paused(), in_pieces():
        ranks = strategy._ranks(options.get("process_group"), is_validated)
        try:
            _call.opened, common = _open(Source(store, ranks))
            load = compat.load_with(lambda: _common_state(store.path, common), check)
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
    with gc_paused(), in_pieces():
        shards = split(expanded)[0]
        validate(shards.tensors + shards.objects, Ranks())


def _common_state_for(given: Any, directory: Location) -> Any:
    """None leaves it to Megatron."""
    if not (store := served_store(directory, getattr(given, "base_strategy", given).config)):
        return None
    with like_stock():
        content = _only_common(store, _call.ranks, _call.began)
    return None if content is None else _common_state(str(directory), content)


def _common_state(directory: str, content: bytes | None) -> Any:
    if content is None:
        return compat.dist_checkpointing.serialization.load_common_state_dict(directory)
    return compat.unpickle_objects(COMMON_KEY, content)[0]


def _note_start(given: Any, call: dict[str, Any]) -> None:
    strategy = getattr(given, "base_strategy", given)
    _call.began = _call.ranks = None
    if isinstance(strategy, FastLoadStrategy) and not _call.opened:
        store = store_at(call["checkpoint_dir"], strategy.config.timeout)
        # An error recurs where all ranks hear of it.
        _call.began = attempt(lambda: ReplacementGuard(store) if store else None)[0]
        _call.ranks = strategy._ranks(call.get("process_group"), call.get("validate_access_integrity", False))


def _open(source: Source) -> tuple[_Opened, bytes | None]:
    """Also gives the common state, checked, if it is stored with the shards."""
    store = source.store
    has_file = source.read_ahead(lambda: store.exists(COMMON_FILE))
    whole = (index := _index(source)) or source.index_of_first
    return _Opened(source, index), source.read_once(lambda: read_common(store, whole, has_file.result()))


def _index(source: Source) -> Index | None:
    content, path = source.metadata(), source.store.path_of(METADATA)
    return None if content is None else source.on_each(lambda: parse_index(content, path))


def _only_common(
    store: Store, ranks: Ranks | None = None, began: ReplacementGuard | None = None
) -> bytes | None:
    source = Source(store, ranks, began)
    return source.read_once(lambda: read_only_common(store))


def _wishes(shards: Shards) -> Wishes:
    boxes: dict[str, list[Any]] = {}
    for shard in shards.tensors:
        boxes.setdefault(shard.key, []).append((tuple(shard.global_offset), stored_shape(shard)))
    return {**boxes, **dict.fromkeys(shard.unique_key for shard in shards.objects)}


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

    dtype, _, chunks = index.tensors[shard.key]
    if (exact := chunks.get(wanted[0])) and exact.sizes == wanted[1]:
        return [Request(shard.key, exact.extent, exact.sizes, [(target, None)], dtype=dtype)]
    parts = [(chunk, box) for chunk in chunks.values() if (box := tensors.overlap(wanted, chunk[:2]))]
    if sum(math.prod(box[1]) for _, box in parts) != target.numel() and not shard.allow_shape_mismatch:
        raise LoadError(f"the checkpoint {directory} holds only a part of {shard.key} at {wanted[0]}")
    reads = []
    for chunk, box in parts:
        origin = None if box == chunk[:2] else tuple(map(operator.sub, box[0], chunk.offsets))
        part = tensors.narrow(target, box, wanted[0])
        reads.append(Request(shard.key, chunk.extent, chunk.sizes, [(part, origin)], dtype=dtype))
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
