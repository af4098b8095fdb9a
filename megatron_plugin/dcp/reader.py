"""Our reader as a `StorageReader` for plain `torch.distributed.checkpoint`."""

import copy
import functools
import io
import os
import pickle
import sys
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import (
    DefaultLoadPlanner,
    FileSystemReader,
    LoadPlan,
    LoadPlanner,
    Metadata,
    ReadItem,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.filesystem import FileSystem
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.planner import LoadItemType
from torch.futures import Future

from ..config import FastCkptConfig
from ..distributed.pickles import in_pieces
from ..distributed.ranks import Ranks, attempt, on_every_rank
from ..engine import read_order
from ..engine.reader import Request
from ..errors import DamagedCheckpointError, FastCkptError, LoadError, describe
from ..format import tensors
from ..format.index import Extent, check_extent
from ..format.metadata import METADATA
from ..format.unpickle import gc_paused
from ..saving.serving import one_directory
from ..stores import Store, bucket_at, store_at, why_unserved
from ..stores.streams import open_in
from ..util.notices import warn_once
from ..util.paths import Location
from ..util.torch_private import LoadCall, keys_before_2_4, load_call, local_boxes
from .index_parts import Wishes
from .lazy_metadata import LazyMetadata, listing
from .source import Sharing, Source


class _Files(FileSystem):
    """What torch's reader opens itself."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout

    def create_stream(self, path: Any, mode: str) -> Any:
        folder, name = os.path.split(path)
        store = bucket_at(folder, self._timeout)
        return open_in(store, name, mode) if store else super().create_stream(path, mode)


class _Seen(NamedTuple):
    """Which save a rank found in a directory. It travels in the plans, unless a planner drops it."""

    path: str
    mark: int | None


class FastReader(FileSystemReader):
    """A replacement for DCP's `FileSystemReader` that checks each shard's CRC.

    It also reads checkpoints that torch wrote. After an error, the state holds a mix of old and new values.
    Like torch's reader it unpickles `.metadata`, so load only checkpoints that you trust. All ranks of a
    load must use this reader, or none.

    Args:
        directory: The checkpoint's directory or URL.
        config: The settings. By default they come from the environment.
        path: Torch's name for `directory`.
        **stock_options: Other arguments of `FileSystemReader`.

    Example:
        dcp.load(state, storage_reader=FastReader("checkpoints/step-100"))
    """

    def __init__(
        self,
        directory: Location | None = None,
        config: FastCkptConfig | None = None,
        *,
        path: Location | None = None,
        **stock_options: Any,
    ) -> None:
        if not store_at(directory := one_directory(directory, path, config)):
            raise LoadError(f"{why_unserved(directory)}. Use torch's reader for it")
        super().__init__(directory, **stock_options)
        self._config = config or FastCkptConfig()
        self.fs = _Files(self._config.timeout)
        self._source: Source | None = None  # from `read_metadata` to the end of `read_data`
        self._mark: int | None = None
        self._part: LazyMetadata | None = None
        self.nbytes = 0  # read from storage by this rank so far

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        store, call, self._source = self._store(), load_call(sys._getframe(1)), None
        is_own = kwargs.get("rank") is not None  # Torch tries that after a failure.
        ranks = Ranks(call.group) if call and not is_own and self._config.backend != "stock" else None
        if call and ranks and ranks.size > 1:
            source = Source(store, ranks, sharing=_sharing(call.planner))
        else:
            source, ranks = Source(store, None), None
        self._source, self._mark = source, source.began.mark
        if is_own or not (ranks or store.exists(METADATA)):
            return super().read_metadata(*args, **kwargs)
        if (content := source.metadata()) is None:
            assert call
            self._part = metadata = listing(source.index_part(_wishes(call)))
        else:
            with gc_paused():
                metadata = pickle.loads(content)
        metadata.storage_meta = getattr(metadata, "storage_meta", None) or StorageMeta()
        metadata.storage_meta.load_id = self.load_id
        return metadata

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        if self._part:  # The planner is done with it, but the caller may look at it later.
            self._part._content, self._part = self._store().read_metadata, None
        return self._stamped(plan)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        self._compare(plans)
        # Where the planner has made new plans, each rank compares its save with the coordinator's.
        return [self._stamped(plan) for plan in plans]

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        super().set_up_storage_reader(metadata, is_coordinator, *args, **kwargs)
        self._entries = metadata.state_dict_metadata

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        source, self._source = self._source, None
        if not (source and source.exchanges):  # Torch then tells the other ranks of a failure, as it was.
            source = Source(self._store(), None, source.began if source else None)
        infos = [self.storage_data.get(item.storage_index) for item in plan.items]
        is_transformed = any(getattr(info, "transform_descriptors", None) for info in infos)
        is_torchs = is_transformed or self._config.backend == "stock"

        def make_reads() -> tuple[list[Request], list[list[Request]]]:
            self._compare([plan])
            with gc_paused():
                reads = [] if is_torchs else self._reads(plan, planner)
            return reads, read_order.conflicts(reads)

        self.nbytes += source.read(self._config, make_reads)
        if is_torchs:
            if self._config.backend != "stock":
                warn_once(f"{self.path} was saved with a DCP extension; torch's reader loads it, unchecked")
            self.nbytes += sum({(i.relative_path, i.offset): i.length for i in infos if i}.values())
            return super().read_data(plan, planner)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _reads(self, plan: LoadPlan, planner: LoadPlanner) -> list[Request]:
        forms = {
            (key, chunk.offsets): (tuple(chunk.sizes), entry.properties.dtype)
            for key in {item.storage_index.fqn for item in plan.items}
            if isinstance(entry := self._entries.get(key), TensorStorageMetadata)
            for chunk in entry.chunks
        }
        loads_archives = _inherits(planner, "load_bytes")
        is_passive = loads_archives and _inherits(planner, "resolve_tensor", "commit_tensor")
        reads = []
        for item in plan.items:
            info = self.storage_data[index := item.storage_index]
            extent = check_extent(Extent(info.relative_path, info.offset, info.length))
            reads.append(read := Request(index.fqn, extent, None))
            if item.type is LoadItemType.BYTE_IO:
                read.is_archive, read.deliver = loads_archives, functools.partial(_load_bytes, item, planner)
            else:
                read.shape, read.dtype = forms.get((index.fqn, index.offset), (None, None))  # type: ignore[arg-type]
                _route(read, item, planner, is_passive)
        return reads

    def _seen(self) -> _Seen:
        return _Seen(str(self.path), self._mark)

    def _stamped(self, plan: LoadPlan) -> LoadPlan:
        if plan.storage_data is None:
            plan = copy.copy(plan)
            plan.storage_data = self._seen()
        return plan

    def _compare(self, plans: list[LoadPlan]) -> None:
        seen = {self._seen(), *(plan.storage_data for plan in plans if isinstance(plan.storage_data, _Seen))}
        if len(seen) > len({path for path, _ in seen}):  # One path has two saves.
            raise LoadError(
                f"the ranks see different checkpoints in {self.path}, as when it is being replaced"
            )

    def _store(self) -> Store:
        if not (store := store_at(self.path, self._config.timeout)):  # `reset` may have changed the path
            raise LoadError(why_unserved(self.path))
        return store


def _inherits(planner: LoadPlanner, *methods: str) -> bool:
    """Whether these are torch's own, and not replaced in a subclass, on the class or on the object."""
    codes = {name: getattr(getattr(planner, name), "__code__", None) for name in methods}
    return all(code and code.co_qualname == f"DefaultLoadPlanner.{name}" for name, code in codes.items())


def _sharing(planner: LoadPlanner) -> Sharing:
    if not _inherits(planner, "finish_plan"):  # If that failed on one rank, it would strand the others.
        return Sharing.ONLY_WHOLE_INDEX
    # A planner of the user's own may look at any entry.
    return (
        Sharing.ALL if _inherits(planner, "set_up_planner", "create_local_plan") else Sharing.WITH_WHOLE_INDEX
    )


def _wishes(call: LoadCall) -> Wishes:
    """All that torch's planner may look up. If the state is at fault, the planner says so itself."""
    twin = DefaultLoadPlanner(call.planner.flatten_state_dict, call.planner.flatten_sharded_tensors)
    if attempt(lambda: twin.set_up_planner(call.state, None, False))[1]:
        return {}
    wishes: Wishes = dict.fromkeys(attempt(lambda: keys_before_2_4(call.state))[0] or ())
    return wishes | {key: attempt(functools.partial(local_boxes, v))[0] for key, v in twin.state_dict.items()}


def _route(read: Request, item: ReadItem, planner: LoadPlanner, is_passive: bool) -> None:
    """Copy straight into the target, unless the planner or the target needs to see the whole shard."""
    if is_passive and read.shape is not None:
        target = planner.resolve_tensor(item).detach()
        if type(target) is torch.Tensor and tensors.kind_of(target) is tensors.Kind.PLAIN:
            _check_fits(item, target)
            origin = None if target.shape == read.shape else tuple(item.storage_offsets)
            if origin and any(
                a + n > size for a, n, size in zip(origin, item.lengths, read.shape, strict=True)
            ):
                raise LoadError(f"the plan reads past the end of a shard of {read.key}")
            read.targets.append((target, origin))
            return
    read.deliver = functools.partial(_load_tensor, item, planner)


def _load_bytes(item: ReadItem, planner: LoadPlanner, content: memoryview) -> None:
    planner.load_bytes(item, io.BytesIO(content))


def _load_tensor(item: ReadItem, planner: LoadPlanner, content: torch.Tensor | memoryview) -> None:
    # A shard comes as checked bytes if the planner has taken its shape out of the metadata.
    shard = (
        torch.load(io.BytesIO(content), "cpu", weights_only=True)
        if isinstance(content, memoryview)
        else content
    )
    target = planner.resolve_tensor(item).detach()
    _check_fits(item, target)
    target.copy_(tensors.narrow(shard, (item.storage_offsets, item.lengths)))
    planner.commit_tensor(item, target)


def _check_fits(item: ReadItem, target: torch.Tensor) -> None:
    if target.shape != item.lengths:
        raise LoadError(f"{item.dest_index.fqn} needs shape {tuple(item.lengths)}, not {tuple(target.shape)}")


def load_state(state: dict[str, Any], path: Location, config: FastCkptConfig) -> int:
    """`dcp.load` with our reader and our errors, which reach every rank. Returns this rank's bytes."""
    reader = FastReader(path, config)
    try:
        with in_pieces():
            dcp.load(state, storage_reader=reader)
    except dcp.CheckpointException as failure:  # It holds every rank's failure, and is no `Exception`.
        causes = {rank: cause for rank, (cause, _) in failure.failures.items()}
        rank = min(causes, key=lambda rank: (not isinstance(causes[rank], DamagedCheckpointError), rank))
        if not isinstance(cause := causes[rank], Exception):
            raise
        if isinstance(cause, FastCkptError) and cause.is_on_every_rank:
            raise cause from failure
        kind = DamagedCheckpointError if isinstance(cause, DamagedCheckpointError) else LoadError
        raise on_every_rank(kind(f"loading {path} failed on rank {rank}: {describe(cause)}")) from failure
    return reader.nbytes
