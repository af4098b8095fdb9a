"""Pickles a `Metadata` with more tensors than it holds, without making torch's objects for them.

Those would be most of a first save's time and memory. It unpickles to the same objects.

What differs from save to save, the `storage_meta` and the names of the files, comes first in an `opening`
that fills the pickle's memo. The `body` only refers to the memo, so it is made once for a plan.
"""

import io
import itertools
import pickle
import struct
from collections.abc import Iterator, Mapping, Sequence
from pickle import APPENDS, BUILD, EMPTY_DICT, EMPTY_LIST, EMPTY_TUPLE, MARK, NEWOBJ, NONE, POP, SETITEMS
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)

from ..util.torch_private import storage_info
from .entries import TensorEntry
from .table import Form, form_of

_PROTOCOL, _UNFRAMED_PROTOCOL = 4, 3
_START = pickle.PROTO + bytes([_PROTOCOL])
_TENSORS_PER_FRAME = 512
_FIELDS = (
    "properties",
    "size",
    "chunks",
    "offsets",
    "sizes",
    "fqn",
    "index",
    "offset",
    "relative_path",
    "length",
)
_number = struct.Struct("<2sq").pack
_LONG = pickle.LONG1 + b"\x08"


def opening(storage_meta: StorageMeta, files: Sequence[str]) -> list[bytes]:
    pickler = pickle.Pickler(buffer := io.BytesIO(), _UNFRAMED_PROTOCOL)
    pickler.fast = True  # It must take no slot of the memo for its parts.
    pickler.dump(storage_meta)
    # Python 3.13 pickles a path under a module that no other version has.
    meta = buffer.getvalue()[len(_START) : -1].replace(b"cpathlib._local\n", b"cpathlib\n")
    return [_START, *_framed((pickle.MEMOIZE + POP).join([meta, *map(_text, files), b""]))]


def body(metadata: Metadata, tensors: Mapping[str, TensorEntry], files: Sequence[str]) -> list[bytes]:
    """The rest of the pickle of `metadata`, with `tensors` added to its entries and its `storage_data`."""
    known = {name: name for name in files}
    for place in metadata.storage_data.values():
        place.relative_path = known[place.relative_path]  # The memo knows an object by its identity.
    if not tensors:
        return [_after_opening(metadata, metadata, files)[0]]
    return list(_Writer(metadata, tensors, files).parts())


def _after_opening(value: object, metadata: Metadata, files: Sequence[str]) -> tuple[bytes, Any]:
    """The opcodes for `value`, and the memo at their end."""
    pickler: Any = pickle.Pickler(buffer := io.BytesIO(), _PROTOCOL)
    pickler.memo = {id(held): (slot, held) for slot, held in enumerate([metadata.storage_meta, *files])}
    pickler.dump(value)
    return buffer.getvalue()[len(_START) :], pickler.memo.copy()


def _framed(opcodes: bytes) -> tuple[bytes, bytes]:
    """Without a frame, some readers make a call for each opcode."""
    return pickle.FRAME + len(opcodes).to_bytes(8, "little"), opcodes


def _get(slot: int) -> bytes:
    return pickle.BINGET + bytes([slot]) if slot < 256 else pickle.LONG_BINGET + slot.to_bytes(4, "little")


def _text(text: str) -> bytes:
    raw = text.encode("utf-8", "surrogatepass")
    if len(raw) < 256:
        return b"%b%c%b" % (pickle.SHORT_BINUNICODE, len(raw), raw)
    return pickle.BINUNICODE + len(raw).to_bytes(4, "little") + raw


class _Writer:
    """`pickle` writes all that the tensors share, and the rest refers to that through the memo."""

    def __init__(self, metadata: Metadata, tensors: Mapping[str, TensorEntry], files: Sequence[str]) -> None:
        self._metadata, self._tensors = metadata, tensors
        forms: dict[Form, Form] = {}
        self._forms = [forms.setdefault(form := form_of(entry), form) for entry in tensors.values()]
        self._info = type(storage_info("", 0, 0))
        classes = (TensorStorageMetadata, ChunkStorageMetadata, MetadataIndex, self._info)
        shared: dict[Any, object] = {same: same for same in (*classes, *_FIELDS)}
        shared |= {dtype: TensorProperties(dtype=dtype) for dtype in dict.fromkeys(form[0] for form in forms)}
        points = (point for _, shape, boxes in forms for point in (shape, *itertools.chain(*boxes)))
        shared |= {point: torch.Size(point) for point in dict.fromkeys(points)}
        shared |= {name: name for name in files}

        head, self._memo = _after_opening([*shared.values(), metadata], metadata, files)
        self._head = head.removesuffix(pickle.STOP) + POP  # as long, so its frame still fits
        self._ref = {value: self._ref_to(made) for value, made in shared.items()}
        self._entries = {id(form): self._entry(form) for form in forms}

    def parts(self) -> Iterator[bytes]:
        yield self._head
        ref, end = self._ref, SETITEMS + BUILD
        # A `MetadataIndex` and a `_StorageInfo`, with gaps for key, corner, file, offset and length.
        before_key, before_corner = (
            self._start(MetadataIndex) + ref["fqn"],
            ref["index"] + NONE + ref["offset"],
        )
        before_file, offset_is, length_is = (
            end + self._start(self._info) + ref["relative_path"],
            ref["offset"],
            ref["length"],
        )
        rows = zip(itertools.count(len(self._memo)), self._tensors.items(), self._forms)
        while some := list(itertools.islice(rows, _TENSORS_PER_FRAME)):
            entries = [self._ref_to(self._metadata.state_dict_metadata), MARK]
            places = [SETITEMS, POP, self._ref_to(self._metadata.storage_data), MARK]
            for slot, (key, entry), form in some:
                entries += (_text(key), pickle.MEMOIZE, self._entries[id(form)])
                start = before_key + _get(slot) + before_corner
                for corner, _, (name, offset, length, _) in entry.chunks.values():
                    where = (offset_is, _number(_LONG, offset), length_is, _number(_LONG, length))
                    places.append(b"".join((start, ref[corner], before_file, ref[name], *where, end)))
            yield from _framed(b"".join([*entries, *places, SETITEMS, POP]))
        yield self._ref_to(self._metadata) + pickle.STOP

    def _ref_to(self, pickled: object) -> bytes:
        return _get(self._memo[id(pickled)][0])

    def _start(self, kind: type) -> bytes:
        return self._ref[kind] + EMPTY_TUPLE + NEWOBJ + EMPTY_DICT + MARK

    def _entry(self, form: Form) -> bytes:
        (dtype, shape, boxes), ref, end = form, self._ref, SETITEMS + BUILD
        start = self._start(ChunkStorageMetadata) + ref["offsets"]
        chunks = [start + ref[corner] + ref["sizes"] + ref[sizes] + end for corner, sizes in boxes]
        fields = (ref["properties"], ref[dtype], ref["size"], ref[shape], ref["chunks"], EMPTY_LIST, MARK)
        return b"".join((self._start(TensorStorageMetadata), *fields, *chunks, APPENDS, end))
