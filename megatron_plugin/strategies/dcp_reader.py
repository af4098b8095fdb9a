"""Our reader as a `StorageReader` for plain `torch.distributed.checkpoint`."""

import dataclasses
import functools
import io
import os
from typing import Any

import torch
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
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.futures import Future

from ..config import FastCkptConfig
from ..engine.read_job import ReadJob, Request
from ..engine.resources import shared_resources
from ..errors import LoadError
from ..format import tensors
from ..format.index import Extent, check_extent
from ..format.metadata import METADATA, check_trailer
from ..notices import warn_once
from ..paths import Location
from ..runs.replacing import Began
from ..stores import Store, bucket_at, store_at, why_unserved
from ..stores.streams import open_in
from .serving import one_directory


class _Files(FileSystem):
    """What torch's reader opens itself."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout

    def create_stream(self, path: Any, mode: str) -> Any:
        folder, name = os.path.split(path)
        store = bucket_at(folder, self._timeout)
        return open_in(store, name, mode) if store else super().create_stream(path, mode)


class FastReader(FileSystemReader):
    """Reads a DCP checkpoint, ours or stock's: `dcp.load(state, storage_reader=FastReader(directory))`.

    Each shard's CRC is checked. After an error, the state holds a mix of old and new values.
    Like torch's reader it unpickles `.metadata`, so load only checkpoints that you trust.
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
        self._began: Began | None = None
        self.nbytes = 0  # read by this rank so far

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        self._began = Began(store := self._store())
        if kwargs.get("rank") is None and store.exists(METADATA):
            check_trailer(store.read_metadata(), store.path_of(METADATA))
        return super().read_metadata(*args, **kwargs)

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return dataclasses.replace(plan, storage_data=(str(self.path), self._began and self._began.mark))

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        if len(seen := {plan.storage_data for plan in plans}) > len(dict(seen)):  # one path with two saves
            raise LoadError(
                f"the ranks see different checkpoints in {self.path}, as when it is being replaced"
            )
        return plans

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        super().set_up_storage_reader(metadata, is_coordinator, *args, **kwargs)
        self._entries = metadata.state_dict_metadata

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        infos = {item.storage_index: self.storage_data[item.storage_index] for item in plan.items}
        self.nbytes += sum(info.length for info in infos.values())
        if self._config.backend == "stock":
            return super().read_data(plan, planner)
        if any(getattr(info, "transform_descriptors", None) for info in infos.values()):
            warn_once(f"{self.path} was saved with a DCP extension; torch's reader loads it, unchecked")
            return super().read_data(plan, planner)

        wanted: dict[MetadataIndex, list[ReadItem]] = {}
        for item in plan.items:
            wanted.setdefault(item.storage_index, []).append(item)
        sizes = {
            (key, chunk.offsets): chunk.sizes
            for key in {index.fqn for index in wanted}
            if isinstance(entry := self._entries[key], TensorStorageMetadata)
            for chunk in entry.chunks
        }
        requests = []
        for index, items in wanted.items():
            extent = check_extent(
                Extent(infos[index].relative_path, infos[index].offset, infos[index].length)
            )
            is_tensor = isinstance(self._entries[index.fqn], TensorStorageMetadata)
            request = Request(index.fqn, extent, tuple(sizes[index.fqn, index.offset]) if is_tensor else None)  # type: ignore[index]
            _route(request, items, planner)
            requests.append(request)
        job = ReadJob(shared_resources(self._config), store := self._store())
        (self._began or Began(store)).unless_replaced(lambda: job.run(requests))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _store(self) -> Store:
        if not (store := store_at(self.path, self._config.timeout)):  # `reset` may have changed the path
            raise LoadError(why_unserved(self.path))
        return store


def _inherits(planner: LoadPlanner, *methods: str) -> bool:
    return all(getattr(type(planner), name) is getattr(DefaultLoadPlanner, name) for name in methods)


def _route(request: Request, items: list[ReadItem], planner: LoadPlanner) -> None:
    """Copy straight into the targets, unless the planner or a target needs to see each whole shard."""
    if request.shape is None:
        request.is_archive = _inherits(planner, "load_bytes")
        request.deliver = functools.partial(_load_bytes, items, planner)
        return
    if _inherits(planner, "resolve_tensor", "commit_tensor"):
        targets = [planner.resolve_tensor(item).detach() for item in items]
        if all(
            type(target) is torch.Tensor and tensors.kind_of(target) is tensors.Kind.PLAIN
            for target in targets
        ):
            for item, target in zip(items, targets, strict=True):
                _check_fits(item, target)
                origin = None if target.shape == request.shape else tuple(item.storage_offsets)
                request.targets.append((target, origin))
            return
    request.deliver = functools.partial(_load_tensor, items, planner)


def _load_bytes(items: list[ReadItem], planner: LoadPlanner, content: memoryview) -> None:
    for item in items:
        planner.load_bytes(item, io.BytesIO(content))


def _load_tensor(items: list[ReadItem], planner: LoadPlanner, shard: torch.Tensor) -> None:
    for item in items:
        target = planner.resolve_tensor(item).detach()
        _check_fits(item, target)
        target.copy_(tensors.narrow(shard, (item.storage_offsets, item.lengths)))
        planner.commit_tensor(item, target)


def _check_fits(item: ReadItem, target: torch.Tensor) -> None:
    if target.shape != item.lengths:
        raise LoadError(f"{item.dest_index.fqn} needs shape {tuple(item.lengths)}, not {tuple(target.shape)}")
