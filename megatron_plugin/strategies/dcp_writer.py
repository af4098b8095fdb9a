"""Our writer as a `StorageWriter` for plain `torch.distributed.checkpoint`."""

import dataclasses
import io
import os
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemWriter, Metadata, SavePlan, SavePlanner, StorageWriter
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from ..config import FastCkptConfig
from ..engine.resources import shared_resources
from ..engine.write_job import WriteJob, write_now
from ..errors import ConfigError, SaveError, describe
from ..format import metadata as names
from ..format import tensors
from ..format.container import Frame, bare_frame, tensor_frame
from ..paths import Location, is_url
from ..stores import Store, store_at
from ..threads import within
from ..torch_private import storage_info, url_writer
from .leftovers import Leftovers
from .serving import one_directory, served_store


class FastWriter(StorageWriter):
    """Writes a stock DCP checkpoint: `dcp.save(state, storage_writer=FastWriter(directory))`.

    A checkpoint that is already in `directory` stays whole until the new one is committed.
    With `backend="stock"`, and for a URL that has no store, torch's own writer does the work.
    """

    def __init__(
        self,
        directory: Location | None = None,
        config: FastCkptConfig | None = None,
        *,
        path: Location | None = None,
        **stock_options: Any,
    ) -> None:
        """Of stock's options, `overwrite` is honoured. Those for threads, files and sync do nothing."""
        directory = one_directory(directory, path, config)
        if name := special_option(FileSystemWriter(directory, **stock_options)):
            raise ConfigError(f"FastWriter can't honour {name}={stock_options[name]!r}")
        self._config, self._stock_options = config or FastCkptConfig(), stock_options
        self._leftovers: Leftovers | None = None
        self.job: WriteJob | None = None  # this rank's last write, for its figures
        self.companions: dict[str, bytes] = {}  # the coordinator commits these files with `.metadata`
        self._own_files: list[str] = []
        self.reset(directory)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"job": None}

    @property
    def checkpoint_id(self) -> str:
        return self._directory

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return store_at(checkpoint_id) is not None

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id:
            self._directory = os.fspath(checkpoint_id)
        self._store = served_store(self._directory, self._config)
        self._stock: StorageWriter | None = None
        if not self._store:
            self._stock = (url_writer if is_url(self._directory) else FileSystemWriter)(
                self._directory, **self._stock_options
            )

    def storage_meta(self) -> StorageMeta | None:
        return self._stock.storage_meta() if self._stock else StorageMeta(checkpoint_id=self._directory)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if self._stock:
            self._stock.set_up_storage_writer(is_coordinator, *args, **kwargs)
        elif not kwargs.get("use_collectives", True):
            raise SaveError("FastWriter commits all ranks together, so it needs use_collectives=True")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        if self._stock:
            return self._stock.prepare_local_plan(plan)
        if self._store and not self._stock_options.get("overwrite", True):
            refuse_to_overwrite(self._store)
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if self._stock:
            return self._stock.prepare_global_plan(plans)
        # A planner that caches plans would also keep a tag sent with them, so each rank draws its own.
        token = names.new_tag() if len(plans) > 1 else None
        return [dataclasses.replace(plan, storage_data=(rank, token)) for rank, plan in enumerate(plans)]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        if self._stock:
            return self._stock.write_data(plan, planner)
        assert self._store
        self._leftovers = leftovers = Leftovers(self._store, plan.storage_data[1])
        try:
            results = self._write(plan, planner)
        except BaseException as error:
            leftovers.remove_all()
            if isinstance(error, OSError):
                raise SaveError(f"saving {self._directory} failed: {describe(error)}") from error
            raise
        leftovers.add(self._own_files)
        future: Future[list[WriteResult]] = Future()
        future.set_result(results)
        return future

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        if self._stock:
            return self._stock.finish(metadata, results)
        locations = [(result.index, result.storage_data) for rank in results for result in rank]
        tag = names.new_tag()
        image = names.MetadataImage(metadata, locations, tag)
        assert self._store and self._leftovers
        self._leftovers.forget()
        contents = {**self.companions, names.METADATA: image.content(tag)}
        commit = self._store.commit(
            contents, {place.relative_path for _, place in locations}, self._own_files
        )
        try:
            within(self._config.timeout, self._directory, commit.stage)
            within(self._config.timeout, self._directory, commit.publish)
        except OSError as error:
            raise SaveError(f"committing {self._directory} failed: {describe(error)}") from error

    def _write(self, plan: SavePlan, planner: SavePlanner) -> list[WriteResult]:
        resources, store = shared_resources(self._config), self._store
        assert store
        target = resources.target(store)
        framed = [_framed(planner.resolve_data(item)) for item in plan.items]
        layout = resources.lay_out([frame for frame, _ in framed], target)
        tag = names.new_tag()
        files = [
            names.data_file_name(plan.storage_data[0], file, tag) for file in range(len(layout.file_sizes))
        ]
        self.job = write_now(resources, layout, [source for _, source in framed], store, target, files)
        self._own_files = files
        return [
            WriteResult(item.index, frame.length, storage_info(files[file], offset, frame.length))
            for item, frame, (file, offset) in zip(plan.items, layout.frames, layout.places, strict=True)
        ]


def special_option(writer: FileSystemWriter) -> str | None:
    """The option, if a stock writer has one, that changes what it writes."""
    if getattr(getattr(writer, "transforms", None), "extensions", None):
        return "_extensions"
    is_usual = getattr(getattr(writer, "serialization_format", None), "name", "TORCH_SAVE") == "TORCH_SAVE"
    return None if is_usual else "serialization_format"


def refuse_to_overwrite(store: Store) -> None:
    if store.exists(names.METADATA):
        raise SaveError(f"a checkpoint already exists in {store.path}, and overwrite=False")


def _framed(data: torch.Tensor | io.BytesIO) -> tuple[Frame, torch.Tensor]:
    if isinstance(data, io.BytesIO):
        content = data.getvalue()
    elif tensors.kind_of(data) is not tensors.Kind.PLAIN:  # only Megatron dequantizes
        content = tensors.serialize_opaque(data, data.shape)
    else:
        return tensor_frame(data.dtype, tuple(data.shape)), data
    return bare_frame(len(content)), tensors.from_bytes(content)
