"""One file of a checkpoint that `diff` or `export` reads, other than a DCP shard."""

import contextlib
import hashlib
import json
import math
import sys
from collections.abc import Collection, Iterator

from ..engine.reader import Request
from ..errors import DamagedCheckpointError, FastCkptError, describe
from ..format import safetensors
from ..format.archive import Record
from ..format.container import contiguous_strides
from ..format.index import Extent
from ..integrity.block_threads import BLOCK_BYTES, BlockThreads
from ..integrity.file_values import TensorView
from ..integrity.formats.base import digest
from ..integrity.formats.torch_file import TORCH_SUFFIXES, holds_tensors
from ..integrity.inert_pickle import FileTensor, is_tensor, load_inert
from ..integrity.pickle_entries import EntryHasher, named_entries
from ..integrity.scan import FileBlock, blocks_of
from ..integrity.values import MAX_IMPLIED_ELEMENTS
from ..runs.replacing import replaced
from ..stores.base import Input, Store
from .training_files import training_entries

_HEAD_BYTES = 512
_FIRST_MEMBERS = (b"/data.pkl", b"/byteorder")  # These begin torch's zips, and our writer's.
_ONLY_ENTRY = "(value)"  # It names what a single file holds, if that is no dict.
_ATTRIBUTES = ".__dict__"


class SourceFile:
    """Its tensors and objects have been listed, and their values have not been checked.

    Their names begin with `label` and a colon, unless the label is empty because the file is the whole
    checkpoint. A file that is neither safetensors nor from `torch.save` is one object, named `label`.
    `crc` is that of the whole file, if a manifest has it.
    """

    def __init__(self, store: Store, name: str, label: str, crc: int | None, *, weights_only: bool) -> None:
        self.store, self.name, self.label, self.path = store, name, label, store.path_of(name)
        self.tensors: dict[str, TensorView] = {}
        self.left_out: set[str] = set()
        self.why_unlisted: str | None = None  # It is set if there may be tensors that could not be listed.
        self.has_checksum = crc is not None
        self._crc, self._weights_only = crc, weights_only
        # It has all but `tensors`. Outside a pickle, an entry is a plain value or a range of bytes.
        self._entries: dict[str, object] = {}
        self._records: dict[str, Record] = {}
        self._is_listed = False
        with self._opened() as file:
            self._size, self._mark = file.size, digest(store, name)
            self._list(file)

    @property
    def objects(self) -> dict[str, str]:
        """The name to show for each key."""
        return {key: key for key in self._entries}

    @property
    def unusual_tensors(self) -> list[str]:
        """Those objects that are tensors, such as sparse ones, whose values can't be read one by one."""
        return [key for key, value in self._entries.items() if is_tensor(value)]

    def check_is_not_replaced(self) -> None:
        with contextlib.suppress(DamagedCheckpointError):
            if (self.store.size(self.name), digest(self.store, self.name)) == (self._size, self._mark):
                return
        raise replaced(self.path)

    def blocks_to_check(self, tensors: Collection[TensorView] | None) -> list[FileBlock]:
        """The blocks whose CRCs vouch for `tensors`, or for the whole file if that is None."""
        records = self._records if self.has_checksum else {}
        if self._crc is not None:
            records = {"": Record(0, self._size, self._crc)}
        elif records and tensors is not None:
            records = {tensor.layout.member: records[tensor.layout.member] for tensor in tensors}
        owners = {tensor.layout.member: key for key, tensor in self.tensors.items() if self._crc is None}
        requests = [
            Request(
                owners.get(member, member), Extent(self.name, at, nbytes), None, is_archive=False, crc=crc
            )
            for member, (at, nbytes, crc) in sorted(records.items(), key=lambda item: item[1])
            if nbytes
        ]
        return list(blocks_of(requests, self._size))

    def digests(self, threads: BlockThreads, keys: Collection[str]) -> dict[str, object]:
        if not keys:
            return {}
        with self._opened() as file:
            if not self._records or not self._is_listed:
                return {key: _digest_outside_pickle(file, self._entries[key]) for key in keys}
            hasher = EntryHasher(file.archive(0, file.size))
            try:
                return {key: hasher.digest(self._entries[key]) for key in keys}
            except (RecursionError, KeyError) as error:
                raise FastCkptError(
                    f"the objects in {self.path} can't be compared: {describe(error)}"
                ) from None

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Input]:
        try:
            with contextlib.closing(self.store.open(self.name)) as file:
                yield file
        except DamagedCheckpointError as error:
            raise DamagedCheckpointError(f"{self.path} is damaged: {error}") from error

    def _list(self, file: Input) -> None:
        head = bytes(file.read(0, min(file.size, _HEAD_BYTES)))
        is_zip = head.startswith(b"PK\x03\x04") and any(member in head for member in _FIRST_MEMBERS)
        if self.name.endswith(safetensors.SUFFIX):
            self._list_safetensors(file)
        elif is_zip or (self.name.endswith(TORCH_SUFFIXES) and not head.startswith(b"\x80")):
            self._list_archive(file)
        elif holds_tensors(self.name):
            self.why_unlisted = "it is not a zip file of torch.save"
        if not self._is_listed:
            self._entries[self.label or _ONLY_ENTRY] = range(file.size)

    def _list_safetensors(self, file: Input) -> None:
        stored = safetensors.read_header(file.read, file.size)
        for key in self._wanted(stored):
            dtype, shape, at, nbytes = stored[key]
            if dtype:
                layout = FileTensor(dtype, shape, key, 0, contiguous_strides(shape))
                self._add_view(self._full_name(key), layout, at, nbytes)
            else:
                self._entries[self._full_name(key)] = range(at, at + nbytes)
                self.why_unlisted = f"{key} has a packed dtype"
        if (metadata := _safetensors_metadata(file)) and not self._weights_only:
            self._entries[self._full_name(safetensors.RESERVED_KEY)] = sorted(metadata.items())
        self._is_listed = True

    def _list_archive(self, file: Input) -> None:
        archive = file.archive(0, file.size)
        self._records = archive.records
        self.has_checksum |= archive.has_crcs
        try:
            if "byteorder" in archive.records:
                archive.check_member("byteorder")
                if next(archive.pieces("byteorder"), b"") != sys.byteorder.encode():
                    raise ValueError("it has another byte order")
            entries = named_entries(load_inert(archive)[0])
        except FastCkptError:
            raise
        except Exception as error:
            self.why_unlisted = describe(error)[:200]
            return
        for key in self._wanted(entries):
            self._add_entry(self._full_name(key), entries[key])
        self.tensors = dict(sorted(self.tensors.items(), key=lambda item: item[1].start))
        self._is_listed = True

    def _add_entry(self, key: str, value: object) -> None:
        if isinstance(value, FileTensor):
            if not (storage := self._records.get(value.member)):
                raise DamagedCheckpointError(f"the storage of {key} is missing")
            # With an expanded view, a few bytes could claim any amount of time and disk.
            if math.prod(value.shape) <= storage.nbytes + MAX_IMPLIED_ELEMENTS:
                self._add_view(key, value, storage.offset, storage.nbytes)
                if value.attributes:
                    self._entries[key + _ATTRIBUTES] = value.attributes
                return
        self._entries[key] = value

    def _add_view(self, key: str, layout: FileTensor, at: int, nbytes: int) -> None:
        self.tensors[key] = TensorView(key, layout, self.store, self.name, at, nbytes)

    def _wanted(self, keys: Collection[str]) -> list[str]:
        groups = training_entries(keys) if self._weights_only else {}
        self.left_out.update(map(self._full_name, groups.values()))
        return [key for key in keys if key not in groups]

    def _full_name(self, key: str) -> str:
        return f"{self.label}:{key}" if self.label and key else self.label or key or _ONLY_ENTRY


def _safetensors_metadata(file: Input) -> dict[str, str]:
    """`read_header` has checked it. The format's name is left out, as not every writer adds it."""
    header = json.loads(bytes(file.read(8, int.from_bytes(file.read(0, 8), "little"))))
    metadata = header.get(safetensors.RESERVED_KEY) or {}
    return {key: text for key, text in metadata.items() if (key, text) != ("format", "pt")}


def _digest_outside_pickle(file: Input, entry: object) -> object:
    if not isinstance(entry, range):
        return entry
    result = hashlib.sha256()
    for start in range(entry.start, entry.stop, BLOCK_BYTES):
        result.update(file.read(start, min(BLOCK_BYTES, entry.stop - start)))
    return result.digest()
