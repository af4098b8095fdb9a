"""Parses and checks one `torch.save` zip, ours or stock's. Its bytes may be anything."""

import functools
import io
import math
import pickle
import struct
import sys
import threading
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from zlib_ng.zlib_ng import crc32, crc32_combine

from ..errors import DamagedCheckpointError, FastCkptError, describe
from . import unpickle
from .container import DESCRIPTOR_MAGIC, STORAGE_CLASSES, contiguous_strides
from .index import is_shape

Read = Callable[[int, int], bytes | memoryview]  # offset and count, within the container

_MAX_DIRECTORY_BYTES = 32 << 20
_MAX_TENSOR_PICKLE_BYTES = 4096
_MAX_SMALL_PICKLE_BYTES = 64 << 10
_MAX_GLOBAL_LENGTH = 500  # torch takes quadratic time to word its refusal of a name
_CHECK_STEP_BYTES = 4 << 20
_DTYPES = {name: dtype for dtype, name in STORAGE_CLASSES.items()}


class Record(NamedTuple):
    offset: int
    nbytes: int
    crc: int


class RawTensor(NamedTuple):
    """A container that holds just one contiguous tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    data: Record

    def values(self, container: memoryview) -> memoryview:
        return container[self.data.offset : self.data.offset + self.data.nbytes]


class RunningCrc:
    """Joins the CRCs of a member's pieces, which any threads add in any order."""

    def __init__(self, nbytes: int, expected: int | None) -> None:
        self.nbytes, self._expected = nbytes, expected
        self.value = self._joined = 0
        self._pieces: dict[int, tuple[int, int]] = {}
        self._lock = threading.Lock()

    def add(self, start: int, content: memoryview) -> bool:
        """Return whether that was the last piece. Raise if the pieces then don't match the saved CRC."""
        piece = crc32(content), len(content)
        with self._lock:
            self._pieces[start] = piece
            while self._joined in self._pieces:
                crc, nbytes = self._pieces.pop(self._joined)
                self.value, self._joined = crc32_combine(self.value, crc, nbytes), self._joined + nbytes
            if self._joined == self.nbytes and self._expected is not None:
                _compare_crc(self.value, self._expected)
            return self._joined == self.nbytes


class Archive:
    def __init__(self, read: Read, length: int) -> None:
        self._read, self._length = read, length
        self._intact = set[str]()
        try:
            with zipfile.ZipFile(_SeekableView(read, length)) as archive:
                members = archive.infolist()
            self.records = {member.filename.partition("/")[2]: self._record(member) for member in members}
            if len(self.records) != len(members) or sum(m.file_size for m in members) > length:
                raise ValueError("its members repeat")
            # torch.serialization.set_crc32_options(False) leaves every CRC at zero.
            self.has_crcs = any(record.crc for record in self.records.values())
        except FastCkptError:
            raise
        except Exception as error:
            raise DamagedCheckpointError(f"not a valid container ({describe(error)[:500]})") from error
        if "data.pkl" not in self.records:
            raise DamagedCheckpointError("the container has no data.pkl")

    def check(self, *, but: str | None = None) -> None:
        for name in self.records:
            if name != but:
                self.check_member(name)

    def check_member(self, name: str) -> None:
        """Compare it with its CRC, in bounded memory, unless that has been done."""
        if self.has_crcs and name not in self._intact:
            crc = 0
            for piece in self.pieces(name):
                crc = crc32(piece, crc)
            _compare_crc(crc, self.records[name].crc)
            self._intact.add(name)

    def pieces(self, name: str) -> Iterator[bytes | memoryview]:
        offset, nbytes, _ = self.records[name]
        for start in range(offset, offset + nbytes, _CHECK_STEP_BYTES):
            yield self._read(start, min(_CHECK_STEP_BYTES, offset + nbytes - start))

    def running_crc(self, name: str) -> RunningCrc:
        _, nbytes, crc = self.records[name]
        return RunningCrc(nbytes, crc if self.has_crcs else None)

    def start(self, count: int) -> bytes:
        return bytes(self._read(0, count))

    def raw_tensor(self) -> RawTensor | None:
        """None for anything unusual. Checks all but the tensor's own bytes."""
        data, recipe = self.records.get("data/0"), self.records["data.pkl"]
        if not data or "data/1" in self.records or recipe.nbytes > _MAX_TENSOR_PICKLE_BYTES:
            return None
        self.check(but="data/0")
        order = self.records.get("byteorder")
        if order and bytes(self._read(order.offset, min(order.nbytes, 8))) != sys.byteorder.encode():
            return None
        described = _describe_tensor(bytes(self._read(recipe.offset, recipe.nbytes)))
        if not described or math.prod(described[1]) * described[0].itemsize != data.nbytes:
            return None
        return RawTensor(*described, data)

    def load_small(self, stand_in: Callable[[str, str], object]) -> Any:
        """Unpickle `data.pkl`, which describes a few values at most. A malformed one may raise anything."""
        recipe = self.records["data.pkl"]
        if recipe.nbytes > _MAX_SMALL_PICKLE_BYTES:
            raise ValueError(f"its pickle exceeds the limit of {_MAX_SMALL_PICKLE_BYTES >> 10} KiB")
        content = bytes(self._read(recipe.offset, recipe.nbytes))
        unpickle.check_bounds(content)
        return unpickle.load(content, stand_in)

    def load_unusual(self, shape: Sequence[int] | None = None) -> torch.Tensor:
        """Leave it to torch's own restricted loader, after a dry run."""
        self.check()
        try:
            # torch takes any other start for its legacy format, and ignores the case of names.
            names = {name.lower() for name in self.records}
            if self._read(0, 4) != b"PK\x03\x04" or len(names) != len(self.records):
                raise ValueError("torch would read another pickle than data.pkl")
            self.load_small(_dry_run)
            tensor = torch.load(
                io.BytesIO(self._read(0, self._length)), map_location="cpu", weights_only=True
            )
        except FastCkptError:
            raise
        except Exception as error:
            raise DamagedCheckpointError(f"torch.load refuses it ({describe(error)[:500]})") from error
        if not isinstance(tensor, torch.Tensor):
            raise DamagedCheckpointError(f"it holds a {type(tensor).__name__}, not a tensor")
        if shape is not None:
            compare_shape(tensor.shape, shape)
        return tensor

    def _record(self, member: zipfile.ZipInfo) -> Record:
        if member.compress_type != zipfile.ZIP_STORED or member.compress_size != member.file_size:
            raise ValueError("a member is compressed, which torch.save never does")
        if not 0 <= member.header_offset <= self._length - 30:
            raise ValueError("a member starts outside it")
        magic, name_length, extra_length = struct.unpack("<4s22x2H", self._read(member.header_offset, 30))
        offset = member.header_offset + 30 + name_length + extra_length
        if magic != b"PK\x03\x04" or offset + member.file_size > self._length:
            raise ValueError("a member's header is wrong")
        if self._read(member.header_offset + 30, name_length) != member.orig_filename.encode():
            raise ValueError("a member has two names")
        return Record(offset, member.file_size, member.CRC)


def in_memory(content: bytes | memoryview) -> Archive:
    return Archive(lambda offset, count: content[offset : offset + count], len(content))


def descriptor_start(crc: int) -> bytes:
    """What follows a member's values."""
    return DESCRIPTOR_MAGIC + crc.to_bytes(4, "little")


def _compare_crc(actual: int, expected: int) -> None:
    if actual != expected:
        raise DamagedCheckpointError(f"its CRC-32 is {actual:08x}, but {expected:08x} was saved")


def compare_shape(found: Sequence[int], listed: Sequence[int]) -> None:
    if found != listed:
        raise DamagedCheckpointError(f"it has shape {tuple(found)}, but .metadata says {tuple(listed)}")


class Templates:
    """Recognizes a container by its head, which shards of one dtype and shape share. Skips zip and pickle."""

    def __init__(self) -> None:
        self._known: dict[int, list[tuple[bytes, RawTensor]]] = {}

    def match(self, content: memoryview) -> RawTensor | None:
        """Only for an intact container: whatever does not match gets the full parse."""
        for head, tensor in self._known.get(len(content), ()):
            if bytes(content[: len(head)]) == head:
                end = len(head) + tensor.data.nbytes
                trailer = descriptor_start(crc32(content[len(head) : end]))
                return tensor if bytes(content[end : end + 8]) == trailer else None
        return None

    def learn(self, content: memoryview, tensor: RawTensor) -> None:
        known = self._known.setdefault(len(content), [])
        if len(known) < 16:
            known.append((bytes(content[: tensor.data.offset]), tensor))


def dtype_named(module: str, name: str) -> torch.dtype | None:
    """For the name of a dtype or of a storage class."""
    if (module, name) == ("torch.storage", "UntypedStorage"):
        return torch.uint8
    dtype = _DTYPES.get(name, vars(torch).get(name)) if module == "torch" else None
    return dtype if isinstance(dtype, torch.dtype) else None


def _dry_run(module: str, name: str) -> object:
    def plain_only(value: object = "", codec: object = "latin1") -> object:
        members = value if isinstance(value, list | dict) else [value]
        kinds = (str, unpickle.Inert) if name == "bytearray" else (str, int, float, unpickle.Inert)
        if codec != "latin1" or not all(isinstance(member, kinds) for member in members):
            raise pickle.UnpicklingError(f"it calls {name} on more than plain values")
        return unpickle.Inert()

    if len(module + name) > _MAX_GLOBAL_LENGTH:
        raise pickle.UnpicklingError(f"a class's name exceeds the limit of {_MAX_GLOBAL_LENGTH} characters")
    # torch's restricted loader allows these, though they can allocate or hash without bound.
    if name in ("bytearray", "set", "Counter", "encode"):
        return plain_only
    return unpickle.empty_dict if name == "OrderedDict" else unpickle.Inert


@functools.lru_cache(maxsize=4096)
def _describe_tensor(recipe: bytes) -> tuple[torch.dtype, tuple[int, ...]] | None:
    def stand_in(module: str, name: str) -> object:
        if module == "torch._utils" and name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return lambda *arguments: [name[-1], *arguments]
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: None
        if dtype := dtype_named(module, name):
            return dtype
        raise pickle.UnpicklingError(name)

    try:
        unpickle.check_bounds(recipe)
        version, storage, offset, shape, strides, _, _, *rest = unpickle.load(recipe, stand_in)
        (dtype,) = rest if version == "3" else (storage[1], *rest)  # anything more is a conjugate bit or so
        if not (is_shape(shape) and isinstance(dtype, torch.dtype) and storage[2] == "0" and offset == 0):
            return None
        steps = zip(shape, strides, contiguous_strides(shape), strict=True)
        return (dtype, shape) if all(size == 1 or found == wanted for size, found, wanted in steps) else None
    except Exception:
        return None


class _SeekableView(io.RawIOBase):
    def __init__(self, read: Read, length: int) -> None:
        self._read, self._length, self._position = read, length, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._length)[whence]
        if position < 0:
            raise OSError("before the start")
        self._position = position
        return position

    def tell(self) -> int:
        return self._position

    def read(self, size: Any = -1) -> bytes:
        left = max(0, self._length - self._position)
        count = left if size is None or size < 0 else min(size, left)
        if count > _MAX_DIRECTORY_BYTES:
            raise ValueError(f"its directory exceeds the limit of {_MAX_DIRECTORY_BYTES >> 20} MiB")
        self._position += count
        return bytes(self._read(self._position - count, count)) if count else b""
