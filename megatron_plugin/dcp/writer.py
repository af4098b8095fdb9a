"""Our writer as a `StorageWriter` for plain `torch.distributed.checkpoint`.

Here torch's `dcp.save` plans and makes the collectives, in place of `Checkpointer`. Each rank runs a
`WriteJob`, and the coordinator has a `RunningSave` of its own that claims, commits and undoes `DcpFiles`.
"""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch.distributed.checkpoint import FileSystemWriter, Metadata, SavePlan, SavePlanner, StorageWriter
from torch.distributed.checkpoint.metadata import StorageMeta
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from ..config import FastCkptConfig
from ..distributed.ranks import Ranks
from ..engine.resources import shared_resources
from ..engine.write_job import WriteJob, write_now
from ..errors import ConfigError, SaveError, describe
from ..format import metadata as names
from ..format import tensors
from ..format.container import Frame, bare_frame, tensor_frame
from ..saving.files import SaveSite
from ..saving.running import RunningSave
from ..saving.serving import one_directory, served_store
from ..stores import Store, store_at
from ..util.paths import Location, is_url
from ..util.torch_private import storage_info, url_writer
from .contents import is_raw_data, serialize_data
from .files import DcpFiles, data_file_names, storage_meta_for
from .leftovers import Leftovers


class FastWriter(StorageWriter):
    """A replacement for DCP's `FileSystemWriter` that writes the same format, and commits it atomically.

    A checkpoint that is already in `directory` stays intact until the new one is committed. With
    `backend="stock"`, and for a URL that the plugin does not serve, torch's own writer does the work.

    Args:
        directory: The checkpoint's directory or URL.
        config: The settings. By default they come from the environment.
        path: Torch's name for `directory`.
        **stock_options: Other arguments of `FileSystemWriter`. `overwrite` is honoured, and those for
            threads, files and syncing do nothing. `_extensions` and another `serialization_format` are
            refused.

    Example:
        dcp.save(state, storage_writer=FastWriter("checkpoints/step-100"))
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
        self._stands_in_for: FileSystemWriter | None = None
        self._may_lack_files = False  # whether ranks may have directories of their own
        self._own_files: list[str] = []
        self._save: RunningSave | None = None  # on the coordinator
        self._is_first_save = False  # of its directory; only the coordinator knows
        self._is_coordinator, self._thread = False, threading.get_ident()
        self.reset(directory)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"job": None, "_save": None}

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
        self._storage_meta = storage_meta_for(self._directory)
        self._stock: StorageWriter | None = None
        if not self._store:
            self._stock = (url_writer if is_url(self._directory) else FileSystemWriter)(
                self._directory, **self._stock_options
            )

    @property
    def save_id(self) -> str | None:
        meta = self.storage_meta()
        return meta.save_id if meta else None

    def storage_meta(self) -> StorageMeta | None:
        if self._stands_in_for:
            return self._stands_in_for.storage_meta()
        return self._stock.storage_meta() if self._stock else dataclasses.replace(self._storage_meta)

    def _stand_in_for(self, writer: FileSystemWriter | None) -> "FastWriter":
        """The switch calls this. The caller's own writer keeps naming the save."""
        self._stands_in_for, self._may_lack_files = writer, True
        return self

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._is_coordinator = is_coordinator
        if self._stock:
            self._stock.set_up_storage_writer(is_coordinator, *args, **kwargs)
        elif not kwargs.get("use_collectives", True):
            raise SaveError("FastWriter commits all ranks together, so it needs use_collectives=True")

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        if self._stock:
            return self._stock.prepare_local_plan(plan)
        assert self._store
        if not self._stock_options.get("overwrite", True):
            refuse_to_overwrite(self._store)
        if self._is_coordinator:  # Torch calls this before any rank writes.
            self._save = RunningSave(self._store, Ranks(alone=True), self._config.timeout)
            files = DcpFiles(SaveSite(self._store, may_lack_files=self._may_lack_files), self.companions)
            with _as_save_error(f"saving {self._directory}"):
                self._store.make()
                self._is_first_save = self._save.claim(files)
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
            with _as_save_error(f"saving {self._directory}"):
                results = self._write(plan, planner)
            leftovers.add([*self._own_files, *(self._files.claims if self._save else ())])
        except BaseException as error:
            leftovers.remove_all()
            if self._save:
                self._save.abort(error)
            raise
        future: Future[list[WriteResult]] = Future()
        future.set_result(results)
        return future

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        if self._stock:
            return self._stock.finish(metadata, results)
        locations = [(result.index, result.storage_data) for rank in results for result in rank]
        storage_meta, files = self.storage_meta(), self._files
        assert storage_meta and self._save and self._leftovers
        files.metadata = functools.partial(names.MetadataImage(metadata, locations).content, storage_meta)
        metadata.storage_meta = storage_meta
        self._leftovers.forget()
        data_files = {place.relative_path for _, place in locations} | set(self._own_files)
        if self._is_first_save:  # Then a rank with nothing to write has made an empty file.
            data_files.update(names.data_file_name(rank, 0) for rank, its in enumerate(results) if not its)
        files.names, files.data_files = self._own_files, data_files
        save, self._save = self._save, None
        save.commit_written()

    @property
    def _files(self) -> DcpFiles:
        assert self._save
        return cast(DcpFiles, self._save.files)

    def _write(self, plan: SavePlan, planner: SavePlanner) -> list[WriteResult]:
        resources, store, rank = shared_resources(self._config), self._store, plan.storage_data[0]
        assert store
        target = resources.target(store)
        framed = [_framed(planner.resolve_data(item)) for item in plan.items]
        layout = resources.lay_out([frame for frame, _ in framed], target)
        sources = [source for _, source in framed]

        def write(tag: int | None) -> list[str]:
            files = data_file_names(rank, len(layout.file_sizes), tag)
            # Torch's `async_save` calls this on a thread of its own, with the copies that it has made.
            is_staged = threading.get_ident() != self._thread
            self.job = write_now(resources, layout, sources, store, target, files, is_staged=is_staged)
            return files

        files = None
        if store.takes_claims and not store.exists(names.METADATA):
            with contextlib.suppress(FileExistsError):  # A killed save, or another job's, has that name.
                files = write(None)
        if files is None:
            files = write(names.new_tag()) if framed else []
        self._own_files = files
        return [
            WriteResult(item.index, frame.length, storage_info(files[file], offset, frame.length))
            for item, frame, (file, offset) in zip(plan.items, layout.frames, layout.places, strict=True)
        ]


def special_option(writer: FileSystemWriter) -> str | None:
    """Return the option, if a stock writer has one, that changes what it writes."""
    if getattr(getattr(writer, "transforms", None), "extensions", None):
        return "_extensions"
    is_usual = getattr(getattr(writer, "serialization_format", None), "name", "TORCH_SAVE") == "TORCH_SAVE"
    return None if is_usual else "serialization_format"


def refuse_to_overwrite(store: Store) -> None:
    if store.exists(names.METADATA):
        raise SaveError(f"Checkpoint already exists and self.overwrite=False. It is in {store.path}")


@contextlib.contextmanager
def _as_save_error(doing: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SaveError(f"{doing} failed: {describe(error)}") from error


def _framed(data: Any) -> tuple[Frame, torch.Tensor]:
    """No plan is kept, so a pickle needs no room to grow."""
    if is_raw_data(data):
        return tensor_frame(data.dtype, tuple(data.shape)), data
    content = serialize_data(data)
    return bare_frame(len(content)), tensors.from_bytes(content)
