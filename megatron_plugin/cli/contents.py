"""All that one checkpoint holds for `diff` and `export`, in DCP directories and in files."""

import collections
import functools
from collections.abc import Callable, Collection, Mapping
from typing import TypeVar

from ..errors import DamagedCheckpointError, FastCkptError
from ..format.manifest import STEP_MANIFEST
from ..format.metadata import DATA_SUFFIX, METADATA
from ..format.names import COMMON_KEY, FORMAT_FILE, LIGHTNING_STATE, NEMO_WEIGHTS
from ..integrity.block_threads import BlockThreads
from ..integrity.checkup import examine
from ..integrity.file_values import SavedTensor, TensorView
from ..integrity.formats.base import Progress
from ..integrity.formats.dcp import DCP
from ..integrity.formats.step import STEP, read_step_manifest
from ..integrity.kinds import MISSING, UNKNOWN, find, holds_shards
from ..integrity.scan import FileBlock, Scan
from ..stores.files import TEMPORARY_SUFFIX
from ..stores.lock import LOCK_FILE
from .one_checkpoint import holds_tensor_files, one_checkpoint
from .place import Place
from .source import Source
from .source_file import SourceFile
from .training_files import is_training_file

T = TypeVar("T")
Part = Source | SourceFile


class Contents:
    """The structure of each part has been checked, and its values have not.

    In a directory of files, a tensor or object is named `FILE:key`, or `DIRECTORY:key` if it is in DCP's
    shards. A checkpoint that is one file, or one DCP directory, has plain keys.
    """

    def __init__(self, path: str, *, weights_only: bool) -> None:
        self.place = place = one_checkpoint(path)
        self.kind = find(place.parent, place.name).kind
        self.shards: list[Source] = []
        self.files: list[SourceFile] = []
        self._weights_only, self._files_left_out = weights_only, set[str]()
        is_file = place.store.entries() is None
        if self.kind in (DCP, MISSING):
            self.shards.append(Source(place, weights_only=weights_only))
        elif not self.kind.is_checkable and not (
            self.kind is UNKNOWN and (is_file or holds_tensor_files(place))
        ):
            raise FastCkptError(
                f"{place.path} is {self.kind.description}. This command takes only PyTorch's DCP format, "
                "such as Megatron's torch_dist, torch.save's zip files and safetensors"
            )
        elif is_file:
            self.files.append(SourceFile(place.parent, place.name, "", None, weights_only=weights_only))
        else:
            self._add_directory(place, "", {}, set(), is_checkpoint=True)
        has_tensors = any(part.index.tensors for part in self.shards) or any(f.tensors for f in self.files)
        if weights_only and not has_tensors:
            raise FastCkptError(f"{place.path} holds no weights")

    @property
    def dcp(self) -> Source | None:
        """The DCP directory, if the checkpoint is one."""
        return self.shards[0] if self.kind is DCP else None

    @property
    def parts(self) -> list[Part]:
        return [*self.shards, *self.files]

    @property
    def left_out(self) -> set[str]:
        return self._files_left_out.union(*(part.left_out for part in self.parts))

    @functools.cached_property
    def tensors(self) -> dict[str, SavedTensor]:
        """In the order in which they are stored."""
        groups: list[Mapping[str, SavedTensor]] = [part.whole_tensors() for part in self.shards]
        groups += [file.tensors for file in self.files]
        return {key: tensor for group in groups for key, tensor in group.items()}

    def add_lightning_state(self) -> None:
        """Lightning keeps its step, loops and schedulers in a file beside the shards."""
        if self.dcp and not self._weights_only and self.dcp.data.exists(LIGHTNING_STATE):
            self.files.append(
                SourceFile(self.dcp.data, LIGHTNING_STATE, LIGHTNING_STATE, None, weights_only=False)
            )

    def unread(self) -> set[str]:
        """Name Megatron's common state, and whatever else lies beside the shards of a DCP checkpoint."""
        names = {part.prefix + COMMON_KEY for part in self.shards if COMMON_KEY in part.index.objects}
        if dcp := self.dcp:
            beside = {name for name in dcp.data.entries() or () if not _is_of_shards(name, dcp)}
            if dcp.data.path != self.place.store.path:
                beside |= set(self.place.store.entries() or ()) - {NEMO_WEIGHTS}
            names |= beside - {FORMAT_FILE, *(file.name for file in self.files)}
        return {name for name in names if not _is_bookkeeping(name)}

    def check_files(
        self, progress: Progress, only: Collection[SavedTensor] | None = None
    ) -> list[SourceFile]:
        """Check the CRCs of the files, or of what `only` those tensors need. Return the files with none."""
        views = collections.defaultdict[str, list[TensorView]](list)
        for tensor in only or ():
            if isinstance(tensor, TensorView):
                views[tensor.store.path_of(tensor.file)].append(tensor)
        files = [file for file in self.files if only is None or file.path in views]
        stores, blocks = {}, collections.defaultdict[str, list[FileBlock]](list)
        for file in files:
            stores[file.store.path] = file.store
            blocks[file.store.path] += file.blocks_to_check(views.get(file.path))
        for path, store in stores.items():
            with BlockThreads(store) as threads:
                problems = Scan(threads, store).run(blocks[path], progress).problems
            if problems:
                name, key, reason = problems[0]
                what = f"{key} in {store.path_of(name)}" if key else store.path_of(name)
                raise DamagedCheckpointError(f"{what} is damaged: {reason}")
        return [file for file in files if not file.has_checksum]

    def unless_replaced(self, read: Callable[[], T]) -> T:
        """What looks like damage, or like a result, may come from a newer save under the same name."""
        for part in self.shards:
            read = functools.partial(part.began.unless_replaced, read)
        try:
            result = read()
        except DamagedCheckpointError:
            self._check_files_are_not_replaced()
            raise
        self._check_files_are_not_replaced()
        return result

    def _check_files_are_not_replaced(self) -> None:
        for file in self.files:
            file.check_is_not_replaced()

    def _add_directory(
        self, place: Place, folder: str, crcs: dict[str, int], above: set[str], *, is_checkpoint: bool
    ) -> None:
        """`folder` is its path in the checkpoint, and `crcs` has the manifests' CRCs by such paths."""
        if (identity := place.store.identity()) in above:
            return
        found, entries = find(place.parent, place.name), place.store.entries() or {}
        if found.kind is STEP or (is_checkpoint and found.kind is not DCP):
            if flaw := examine(place.parent, place.name, untrusted=True).flaw():
                raise DamagedCheckpointError(f"{place.path} is not whole: {flaw}")
            if found.kind is STEP and (manifest := read_step_manifest(place.store)):
                crcs = crcs | {folder + name: crc for name, (_, crc) in manifest.files.items()}
                crcs |= {folder + name: member.crc for name, member in manifest.members.items()}
        names = sorted(name for name in entries if not _is_bookkeeping(name))
        if METADATA in entries or (holds_shards(entries) and found.kind is DCP):
            prefix = f"{folder[:-1]}:" if folder else ""
            self.shards.append(shards := Source(place, prefix, weights_only=self._weights_only))
            names = [name for name in names if not _is_of_shards(name, shards)]
        inner = found.kind.inner(found)
        for name in names:
            label = folder + name
            if self._weights_only and is_training_file(name, entries):
                self._files_left_out.add(label)
            elif entries[name].is_directory:
                self._add_directory(
                    place.child(name), f"{label}/", crcs, above | {identity}, is_checkpoint=name in inner
                )
            else:
                file = SourceFile(
                    self.place.store, label, label, crcs.get(label), weights_only=self._weights_only
                )
                self.files.append(file)


def _is_of_shards(name: str, shards: Source) -> bool:
    return name == METADATA or name.endswith(DATA_SUFFIX) or name in shards.index.file_ends


def _is_bookkeeping(name: str) -> bool:
    return name in (STEP_MANIFEST, LOCK_FILE, f"{METADATA}.tmp") or name.endswith(TEMPORARY_SUFFIX)
