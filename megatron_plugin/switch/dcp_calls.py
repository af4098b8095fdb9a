"""Stand-ins for `dcp.save`, `async_save` and `load`. Each gets torch's own as `original`."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, cast

import torch.distributed.checkpoint as dcp

from ..dcp.contents import DcpContents
from ..dcp.files import DcpFiles, storage_meta_for
from ..dcp.lazy_metadata import LazyMetadata
from ..dcp.reader import FastReader
from ..dcp.stock_errors import like_stock
from ..dcp.writer import FastWriter, refuse_to_overwrite, special_option
from ..distributed.pickles import in_pieces
from ..distributed.ranks import Ranks
from ..saving import background
from ..saving.checkpointer import Checkpointer, is_part_of_a_save, turn_at
from ..saving.running import RunningSave
from ..saving.serving import served_store
from ..stores import Store
from ..timing.timed_save import TimedSave
from ..util.torch_private import stages_in_background
from . import saves


@saves.per_thread
def checkpointer() -> Checkpointer:
    ours = Checkpointer(saves.clock().config, saves.clock())
    ours.overlaps_saves = True  # Torch's `async_save` never waits for an earlier one.
    return ours


def save(original: Any, *args: Any, **options: Any) -> Any:
    if saves.is_an_adapters() or not (call := _Call.of(args, options, "storage_writer")):
        return original(*args, **options)
    with saves.timing(call.path, call.ranks) as timed:
        if store := call.store_for_a_kept_plan():
            with like_stock(), turn_at(store, call.ranks):
                _wait_for_earlier_saves(timed)
                return call.start(store, False, _saved_metadata)
        _wait_for_earlier_saves(timed)
        writer, started = call.writer(), time.monotonic()
        with in_pieces():
            metadata = original(call.state, **{**call.options, "storage_writer": writer})
        if isinstance(writer, FastWriter) and writer.job:
            saves.clock().note_sync_job(writer.job, started)
        return metadata


def async_save(original: Any, *args: Any, **options: Any) -> Any:
    if is_part_of_a_save() or not (call := _Call.of(args, options, "storage_writer")):
        return original(*args, **options)
    stager = options.get("async_stager")
    with saves.timing(call.path, call.ranks) as timed:
        timed.watch.asynchronous, future = True, background.SaveFuture(timed)

        def commit_later(running: RunningSave) -> Future[Any]:
            return background.commit([running], timed, future, _saved_metadata(running), like_stock)

        # A stager that copies beside training blocks for less than our copy would, so it keeps that job.
        if (in_background := stages_in_background(stager)) is None:
            saves.leave_alone(f"the stager {type(stager).__name__}")
        elif not in_background and (store := call.store_for_a_kept_plan()):
            with like_stock(), turn_at(store, call.ranks):
                _wait_for_earlier_saves(timed, only_to=store)
                return call.start(store, True, commit_later)
        response = original(call.state, **{**call.options, "storage_writer": (writer := call.writer())})
        if isinstance(writer, FastWriter):
            timed.last_steps.append(lambda: timed.watch.phases.note(writer.job) if writer.job else None)
        if isinstance(response, Future):
            return background.follow(response, timed, future)
        response.upload_completion = background.follow(response.upload_completion, timed, future)
        return response


def load(original: Any, *args: Any, **options: Any) -> Any:
    call = _Call.of(args, options, "storage_reader")
    if not call or not (clock := saves.clock_for_a_load()):
        return original(*args, **options)
    reader = call.storage
    if reader is not None and type(reader) not in (dcp.FileSystemReader, FastReader):
        saves.leave_alone(f"the reader {type(reader).__name__}")
        return original(*args, **options)
    if not served_store(call.path, clock.config):
        return original(*args, **options)
    if type(reader) is not FastReader:
        reader = FastReader(call.path, clock.config)
        if hasattr(call.storage, "transforms"):  # the user's extensions
            reader.transforms = call.storage.transforms
    with saves.timing_a_load(call.path, call.ranks) as nbytes:
        before = reader.nbytes
        with in_pieces():
            original(call.state, **{**call.options, "storage_reader": reader})
        nbytes.append(reader.nbytes - before)
    if call.storage not in (None, reader):  # Stock leaves these on the caller's reader.
        call.storage.reset(options.get("checkpoint_id"))
        call.storage.load_id, call.storage.storage_data = reader.load_id, reader.storage_data


class _Call:
    def __init__(self, state: Any, options: dict[str, Any], storage: Any, path: str) -> None:
        self.state, self.options, self.storage, self.path = state, options, storage, path
        self.ranks = Ranks(options.get("process_group"), alone=bool(options.get("no_dist")))

    @classmethod
    def of(cls, args: tuple[Any, ...], given: dict[str, Any], storage_name: str) -> "_Call | None":
        """None for arguments that torch is about to refuse."""
        options = dict(zip(("state_dict", storage_name), args, strict=False)) | given
        storage = options.get(storage_name)
        path = (
            options.get("checkpoint_id")
            or getattr(storage, "checkpoint_id", None)
            or getattr(storage, "path", None)
        )
        if len(args) > 2 or "state_dict" not in options or not (path or storage):
            return None
        return cls(options.pop("state_dict"), options, storage, str(path or f"{type(storage).__name__}://"))

    def store_for_a_kept_plan(self) -> Store | None:
        planner = self.options.get("planner")
        is_stock = self._has_stock_writer() and (planner is None or type(planner) is dcp.DefaultSavePlanner)
        return served_store(self.path, saves.clock().config) if is_stock else None

    def start(self, store: Store, asynchronous: bool, hand_out: Callable[[RunningSave], Any]) -> Any:
        def take() -> DcpContents:
            if not getattr(self.storage, "overwrite", True):
                refuse_to_overwrite(store)
            return DcpContents(self.state, self.options.get("planner"), is_first=self.ranks.is_first)

        return checkpointer().start(
            take, store, self.ranks, asynchronous, storage_meta=self._storage_meta(), hand_out=hand_out
        )

    def _storage_meta(self) -> Any:
        if not self.storage:
            return storage_meta_for(self.path)
        self.storage.reset(self.options.get("checkpoint_id"))
        return self.storage.storage_meta()

    def writer(self) -> Any:
        """For a save that torch drives, as with a planner of the user's own."""
        config = saves.clock().config
        if self._has_stock_writer():
            if not served_store(self.path, config):
                return self.storage
            ours = FastWriter(self.path, config, overwrite=getattr(self.storage, "overwrite", True))
            if self.storage:
                self.storage.reset(self.options.get("checkpoint_id"))
            return ours._stand_in_for(self.storage)
        if type(self.storage) not in (FastWriter, getattr(dcp, "HuggingFaceStorageWriter", None)):
            saves.leave_alone(
                f"this use of the writer {type(self.storage or dcp.FileSystemWriter('.')).__name__}"
            )
        return self.storage

    def _has_stock_writer(self) -> bool:
        writer = self.storage
        is_stock = writer is None or (type(writer) is dcp.FileSystemWriter and not special_option(writer))
        return is_stock and self.options.get("use_collectives", True)


def _wait_for_earlier_saves(timed: TimedSave, only_to: Store | None = None) -> None:
    started = time.monotonic()
    if background.wait_for_saves(only_to):
        timed.watch.phases.wait_s += time.monotonic() - started


def _saved_metadata(save: RunningSave) -> LazyMetadata:
    return LazyMetadata(cast(DcpFiles, save.files).metadata)
