"""Lays out the zip that `torch.save` would write, so that its size is known before a byte moves.

A tensor's container is a head, the tensor's raw bytes, and a tail. Head and tail follow from dtype and
shape alone, but for the CRCs in the tail: the data's twice, and for a large tensor one for each of its
sections, so that a part of it can be read and checked.

- The head has the members `data.pkl`, `byteorder` and `version`, and the header of `data/0`, whose extra
  field pads to 64 bytes.
- The tail has the data descriptor and the central directory. Past 4 GiB they are zip64.
- For a payload of 4 MiB or more, the extra field `FC` of `data/0` in the central directory has a section's
  size, as 8 bytes, and then the CRC-32 of each of 16 to 512 sections. Torch ignores it. If a section's CRC
  does not match, the entire tensor is read, and the payload's CRC decides. Rows that are split in 2, 4, 8
  or 16 cost no extra reading, while a cut along the columns touches every section.
- A pickled object's length drifts, so it gets a slot that is an eighth larger, and at least 1 KiB. Zeros
  fill the slot before its central directory.
"""

import functools
import io
import math
import pickle
import struct
import sys
from collections import OrderedDict
from typing import Any, NamedTuple

import torch
from zlib_ng.zlib_ng import crc32

from ..util.torch_private import rebuild_tensor_v2, rebuild_tensor_v3

ALIGNMENT = 64
DESCRIPTOR_MAGIC = b"PK\x07\x08"

_ZIP32_LIMIT = 0xFFFFFFFF
_ZIP64_END_BYTES = 98
_CRC_FOLLOWS_DATA = 0x8
_FIRST_DOS_DATE = 0x21
_CRC_IN_CENTRAL_ENTRY = 16
_SECTIONS_FIELD = b"FC"
MIN_SECTIONED_BYTES = 4 << 20
# Each section's CRC costs a writer the GIL once, so there are many only if they are large.
_SECTION_COUNTS = {count: 256 << 10 if count <= 64 else 4 << 20 for count in (16, 32, 64, 128, 256, 512)}

# Dtypes that torch pickles with a storage class of their own. Newer ones go with untyped storage.
STORAGE_CLASSES = {
    torch.float64: "DoubleStorage",
    torch.float32: "FloatStorage",
    torch.float16: "HalfStorage",
    torch.bfloat16: "BFloat16Storage",
    torch.int64: "LongStorage",
    torch.int32: "IntStorage",
    torch.int16: "ShortStorage",
    torch.int8: "CharStorage",
    torch.uint8: "ByteStorage",
    torch.bool: "BoolStorage",
    torch.complex64: "ComplexFloatStorage",
    torch.complex128: "ComplexDoubleStorage",
}


class Sections(NamedTuple):
    """A payload's runs of `nbytes`, the last of which may be shorter. Their CRCs are at `at` in the tail."""

    nbytes: int
    at: int


class Frame(NamedTuple):
    """What surrounds `nbytes` of payload in a file. Head, payload and tail end on `ALIGNMENT`."""

    head: bytes
    nbytes: int
    tail: bytes
    crc_at: tuple[int, ...]  # where in the tail the payload's CRC-32 goes
    length: int  # without the padding that ends the tail
    sections: Sections | None = None


class Member(NamedTuple):
    """A zip member as the central directory lists it."""

    name: str
    offset: int
    nbytes: int
    crc: int
    streamed: bool = True
    extra: bytes = b""  # fields that only the central directory has


def _frame(head: bytes, nbytes: int, tail: bytes, crc_at: tuple[int, ...]) -> Frame:
    length = len(head) + nbytes + len(tail)
    return Frame(head, nbytes, tail + bytes(-length % ALIGNMENT), crc_at, length)


def bare_frame(nbytes: int) -> Frame:
    """For bytes that are a container already."""
    return _frame(b"", nbytes, b"", ())


def member_frame(name: str, nbytes: int) -> Frame:
    """For one member of a zip whose central directory is written later."""
    return _frame(_local_header(Member(name, 0, nbytes, 0)), nbytes, _descriptor(nbytes), (4,))


@functools.lru_cache(maxsize=4096)
def tensor_frame(dtype: torch.dtype, shape: tuple[int, ...], with_sections: bool = True) -> Frame:
    """Earlier releases wrote no sections."""
    nbytes = math.prod(shape) * dtype.itemsize
    section = _section_bytes(nbytes) if with_sections and nbytes >= MIN_SECTIONED_BYTES else 0
    crcs = bytes(4 * -(-nbytes // section) if section else 0)
    field = struct.pack("<2sHQ", _SECTIONS_FIELD, 8 + len(crcs), section) + crcs if section else b""
    small = {"data.pkl": _tensor_pickle(dtype, shape), "byteorder": sys.byteorder.encode(), "version": b"3\n"}
    head, members = b"", []
    for name, content in small.items():
        members.append(Member(name, len(head), len(content), crc32(content), streamed=False))
        head += _local_header(members[-1]) + content
    data = Member("data/0", len(head), nbytes, 0, extra=field)
    head += _local_header(data)
    descriptor = _descriptor(nbytes)
    data_entry = len(descriptor) + sum(len(_central_entry(member)) for member in members)
    tail = descriptor + _central_directory([*members, data], len(head) + nbytes + len(descriptor))
    frame = _frame(head, nbytes, tail, (4, data_entry + _CRC_IN_CENTRAL_ENTRY))
    crcs_at = data_entry + len(_central_entry(data)) - len(crcs)
    return frame._replace(sections=Sections(section, crcs_at)) if section else frame


def _section_bytes(nbytes: int) -> int:
    """Their number is a power of two, so that the usual ways to split a tensor's rows cut between them."""
    count = max(count for count, least in _SECTION_COUNTS.items() if nbytes >= count * least)
    return -(-nbytes // (count * ALIGNMENT)) * ALIGNMENT


def zip_ending(members: list[Member], offset: int, name: str, content: bytes) -> bytes:
    """One more member, at `offset`, and then the directory of all."""
    last = Member(name, offset, len(content), crc32(content), streamed=False)
    head = _local_header(last)
    return head + content + _central_directory([*members, last], offset + len(head) + len(content))


def _central_directory(members: list[Member], offset: int) -> bytes:
    """Everything after a zip's last member, for a directory that starts at `offset`."""
    entries = b"".join(map(_central_entry, members))
    wide = len(members) >= 0xFFFF or offset + len(entries) >= _ZIP32_LIMIT
    return entries + _end_records(len(members), len(entries), offset, wide=wide)


def slot_for(nbytes: int) -> int:
    """Room for a pickled object of about this size, whose length drifts from save to save."""
    return nbytes + max(nbytes // 8, 1024)


def fits_slot(nbytes: int, slot: int) -> bool:
    """One that has shrunk to less than half does not, so that the room is given back."""
    return nbytes + _ZIP64_END_BYTES <= slot <= 2 * slot_for(nbytes)


def padded(archive: bytes, slot: int) -> bytearray:
    """The output of `torch.save`, grown to `slot` bytes by zeros before its central directory.

    Not after its end: torch searches backwards for the end record, and fails with some paddings over 4 KiB.
    """
    magic, count, size, offset = struct.unpack("<4s6xH2I2x", archive[-22:])
    if magic != b"PK\x05\x06":
        raise ValueError("torch.save did not write a zip")
    if archive[-_ZIP64_END_BYTES:].startswith(b"PK\x06\x06"):
        count, size, offset = struct.unpack_from("<32x3Q", archive, len(archive) - _ZIP64_END_BYTES)
    moved = slot - _ZIP64_END_BYTES - size
    grown = bytearray(slot)
    grown[:offset] = memoryview(archive)[:offset]
    grown[moved:] = archive[offset : offset + size] + _end_records(count, size, moved, wide=True)
    return grown


def _end_records(count: int, size: int, offset: int, *, wide: bool) -> bytes:
    narrow = (min(count, 0xFFFF),) * 2 + (min(size, _ZIP32_LIMIT), min(offset, _ZIP32_LIMIT))
    end = struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, *narrow, 0)
    if not wide:
        return end
    record = struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, size, offset)
    return record + struct.pack("<4sIQI", b"PK\x06\x07", 0, offset + size, 1) + end


@functools.lru_cache(maxsize=4096)
def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def _archive_name(member: Member) -> bytes:
    return f"archive/{member.name}".encode()


def _local_header(member: Member) -> bytes:
    name, extra = _archive_name(member), b""
    flags, crc, size = (_CRC_FOLLOWS_DATA, 0, 0) if member.streamed else (0, member.crc, member.nbytes)
    if member.nbytes >= _ZIP32_LIMIT:
        size, extra = _ZIP32_LIMIT, struct.pack("<2H2Q", 1, 16, 0, 0)
    if member.streamed:  # torch's own padding field, which aligns the data
        padding = -(member.offset + 30 + len(name) + len(extra) + 4) % ALIGNMENT
        extra += struct.pack("<2sH", b"FB", padding) + b"Z" * padding
    fields = (45, flags, 0, 0, _FIRST_DOS_DATE, crc, size, size, len(name), len(extra))
    return struct.pack("<4s5H3I2H", b"PK\x03\x04", *fields) + name + extra


def _descriptor(nbytes: int) -> bytes:
    return struct.pack("<4sI2Q" if nbytes >= _ZIP32_LIMIT else "<4s3I", DESCRIPTOR_MAGIC, 0, nbytes, nbytes)


def _central_entry(member: Member) -> bytes:
    name = _archive_name(member)
    wide = [value for value in (member.nbytes, member.nbytes, member.offset) if value >= _ZIP32_LIMIT]
    extra = struct.pack(f"<2H{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
    extra += member.extra
    size, offset = min(member.nbytes, _ZIP32_LIMIT), min(member.offset, _ZIP32_LIMIT)
    flags = _CRC_FOLLOWS_DATA if member.streamed else 0
    fields = (45, 45, flags, 0, 0, _FIRST_DOS_DATE, member.crc, size, size, len(name), len(extra))
    return struct.pack("<4s6H3I5H2I", b"PK\x01\x02", *fields, 0, 0, 0, 0, offset) + name + extra


def _tensor_pickle(dtype: torch.dtype, shape: tuple[int, ...]) -> bytes:
    storage = object()
    hooks: OrderedDict[int, Any] = OrderedDict()
    arguments = (storage, 0, shape, contiguous_strides(shape), False, hooks)
    recipe: tuple[Any, ...]
    if dtype in STORAGE_CLASSES:
        recipe = (rebuild_tensor_v2, arguments)
        storage_class, count = getattr(torch, STORAGE_CLASSES[dtype]), math.prod(shape)
    else:
        recipe = (rebuild_tensor_v3, (*arguments, dtype))
        storage_class, count = torch.UntypedStorage, math.prod(shape) * dtype.itemsize

    class Tensor:
        def __reduce__(self) -> tuple[Any, ...]:
            return recipe

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: object) -> object:
            return ("storage", storage_class, "0", "cpu", count) if value is storage else None

    buffer = io.BytesIO()
    Pickler(buffer, protocol=2).dump(Tensor())
    return buffer.getvalue()
