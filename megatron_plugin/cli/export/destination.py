"""Where an export goes: what may be replaced there, the files that it makes, and their removal."""

import contextlib
import enum
import os
import re
from collections.abc import Callable, Collection, Iterator

from ...errors import FastCkptError, SaveError, describe
from ...format.layout import PAGE
from ...format.manifest import STEP_MANIFEST
from ...format.names import LEGACY_RANK_PREFIX, NEMO_WEIGHTS, TRAIN_STATE
from ...format.trackers import MAX_TRACKER_BYTES, STATE_TRACKER, TEXT_TRACKER
from ...integrity.block_threads import BlockOutput, BlockThreads
from ...integrity.kinds import holds_shards
from ...stores import Store
from ...stores.base import Target
from ..contents import Contents
from ..discover import is_within, place_of
from . import safetensors_files

_OF_A_TRAINERS_STEP = re.compile(r"scheduler\.pt|rng_state(_[0-9]+)?\.pth|.*_states\.pt|.*_rank_[0-9]+\.pt")
_MEGATRONS_NAME = re.compile(r"iter_([0-9]{7,})|release")
_PARTS_IN_FLIGHT = 4  # a bucket's client keeps each in memory
_NOT_WRITTEN = "was not written"


class DirectoryLayout(enum.Enum):
    RUN = "a Megatron run"
    NEMO = "a NeMo checkpoint"
    SHARDS = "a DCP checkpoint"
    SAFETENSORS = "safetensors"
    STEP = "a trainer's step with a manifest"
    OTHER = "a checkpoint in Megatron's legacy format"


class ExportDestination:
    """Before the commit, leaving it by an error removes all that was made."""

    def __init__(self, path: str, source: Contents, as_safetensors: bool, overwrite: bool) -> None:
        self._place = place = place_of(path)
        source_data = source.dcp.data if source.dcp else source.place.store
        is_nemos = source_data.path != source.place.store.path
        # Megatron loads only from a directory with a tracker.
        needs_run = _MEGATRONS_NAME.fullmatch(source.place.name) and not _MEGATRONS_NAME.fullmatch(place.name)
        self._step = source.place.name if needs_run and not as_safetensors else None
        self.checkpoint = place.store.child(self._step) if self._step else place.store
        self.checkpoint_path = os.path.join(place.path, self._step) if self._step else place.path
        self.data = (
            self.checkpoint.child(NEMO_WEIGHTS) if is_nemos and not as_safetensors else self.checkpoint
        )
        self.notes: list[str] = []
        self.nbytes = 0
        self._outcome = _NOT_WRITTEN
        self._files: list[BlockOutput] = []
        self._small_files: list[tuple[Store, str]] = []
        self._targets: dict[tuple[str, str], Target] = {}

        here, there = place.store.identity(), source.place.store.identity()
        if is_within(there, here) or is_within(there, self.data.identity()):
            raise FastCkptError(f"{source.place.path} is {path} or lies inside it: export to another place")
        if is_within(here, there) or is_within(self.data.identity(), source_data.identity()):
            raise FastCkptError(f"{path} lies inside {source.place.path}: export to another place")
        for store, name in _links(source, as_safetensors):
            if is_within(store.child(name).identity(), self.data.identity()):
                raise FastCkptError(f"{store.path_of(name)} links into {path}: export to another place")
        entries = place.store.entries()
        self._was_there = entries is not None
        if entries is None and place.name and place.parent.exists(place.name):
            raise FastCkptError(f"{path} is a file, and DST must be a directory")
        if not overwrite and _holds_files(place.store):
            raise FastCkptError(f"{path} exists. Pass --overwrite to replace the checkpoint in it")
        if as_safetensors:
            inner = DirectoryLayout.SAFETENSORS
        elif is_nemos:
            inner = DirectoryLayout.NEMO
        else:
            inner = DirectoryLayout.SHARDS
        for store, wanted in {
            place.store.path: (place.store, DirectoryLayout.RUN),
            self.checkpoint.path: (self.checkpoint, inner),
        }.values():
            if others := _layouts(store) - {wanted}:
                raise FastCkptError(
                    f"{store.path} holds {min(other.value for other in others)}, which {wanted.value} can't "
                    "replace in one step. Remove it, or export to another place"
                )

    def __enter__(self) -> "ExportDestination":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            return
        if self._outcome == _NOT_WRITTEN:
            self._remove_own()
        if isinstance(error, FastCkptError | OSError):
            raise SaveError(f"{describe(error)}\n{self._place.path} {self._outcome}.") from error
        error.add_note(f"{self._place.path} {self._outcome}.")

    @contextlib.contextmanager
    def committing(self, may_have_arrived: Callable[[], bool]) -> Iterator[None]:
        """Files stay whenever a checkpoint might name them."""
        self._outcome = (
            "may or may not hold the new checkpoint, so its files are left: export again with --overwrite"
        )
        try:
            yield
        except BaseException:
            with contextlib.suppress(FastCkptError):
                self._outcome = self._outcome if may_have_arrived() else _NOT_WRITTEN
            raise
        self._outcome = "holds the new checkpoint" + ", but its trackers may not name that" * bool(self._step)

    def new_file(self, threads: BlockThreads, store: Store, name: str, size: int) -> BlockOutput:
        # A direct write must end on a page.
        backend = "buffered" if size % PAGE or threads.config.backend == "stock" else threads.config.backend
        if (store.path, backend) not in self._targets:
            store.make()
            self._targets[store.path, backend] = store.target(backend)._replace(requests=_PARTS_IN_FLIGHT)
        self._files.append(
            BlockOutput(store, name, size, self._targets[store.path, backend], threads.stopping)
        )
        self.nbytes += size
        return self._files[-1]

    def write(self, store: Store, name: str, content: bytes) -> None:
        store.make()
        if not store.exists(name):
            self._small_files.append((store, name))
        self.nbytes += len(content)
        store.write(name, content)

    def point_trackers(self) -> None:
        if not self._step:
            return
        run, state = self._place.store, None
        if self._step != "release" and self.checkpoint.exists(TRAIN_STATE):
            state = self.checkpoint.read(TRAIN_STATE, MAX_TRACKER_BYTES)
        run.write(TEXT_TRACKER, (self._step.removeprefix("iter_").lstrip("0") or "0").encode())
        if state:
            run.write(STATE_TRACKER, state)
        elif run.exists(STATE_TRACKER):  # it would overrule the other
            run.remove(STATE_TRACKER)
            if run.exists(STATE_TRACKER):
                raise SaveError(
                    f"{run.path_of(STATE_TRACKER)} names another checkpoint, and can't be removed"
                )

    def _remove_own(self) -> None:
        for file in self._files:
            if file.output:
                if not file.is_finished:
                    file.output.abandon()
                file.store.remove(file.name)
        for store, name in self._small_files:
            store.remove(name)
        parent, name, _ = self._place
        if self._was_there:
            parent, name = self._place.store, self._step or ""
        with contextlib.suppress(OSError, FastCkptError):
            # An empty `iter_N` would pass for a save that was killed.
            if name and parent.child(name).entries() is not None and not _holds_files(parent.child(name)):
                parent.retire(name)
                parent.reclaim()


def _links(source: Contents, as_safetensors: bool) -> Iterator[tuple[Store, str]]:
    """The source's files that may be links to one that the export would replace."""
    yield from ((file.store, file.name) for file in source.files if file.tensors)
    if (dcp := source.dcp) and not as_safetensors:
        for name, entry in (dcp.data.entries() or {}).items():
            if entry.is_link and name in dcp.index.file_ends:
                yield dcp.data, name


def _holds_files(store: Store) -> bool:
    entries = store.entries() or {}
    if any(entry.is_link or not entry.is_directory for entry in entries.values()):
        return True
    return any(_holds_files(store.child(name)) for name in entries)


def _layouts(store: Store) -> set[DirectoryLayout]:
    names: Collection[str] = store.entries() or ()
    signs = {
        DirectoryLayout.RUN: any(_MEGATRONS_NAME.fullmatch(name) for name in names),
        DirectoryLayout.NEMO: NEMO_WEIGHTS in names
        and holds_shards(store.child(NEMO_WEIGHTS).entries() or ()),
        DirectoryLayout.SHARDS: holds_shards(names),
        DirectoryLayout.SAFETENSORS: safetensors_files.INDEX_FILE in names and not holds_shards(names),
        DirectoryLayout.STEP: STEP_MANIFEST in names or any(map(_OF_A_TRAINERS_STEP.fullmatch, names)),
        DirectoryLayout.OTHER: any(name.startswith(LEGACY_RANK_PREFIX) for name in names),
    }
    return {layout for layout, is_there in signs.items() if is_there}
