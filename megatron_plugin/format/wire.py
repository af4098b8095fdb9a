"""The frames between two ranks of the local tier. They name a checkpoint and a file, never a path."""

import enum
import re
import struct
from typing import NamedTuple

HEADER = struct.Struct("!BBQQ")  # the verb, the length of the name that follows, an offset and a length
REPLY = struct.Struct(
    "!?Q"
)  # whether it worked, and the file's size or the length of the reason that follows
MAX_FILE_BYTES = 1 << 44
MAX_REASON_BYTES = 1000
# A step's directory may have one level of subdirectories.
_NAME = re.compile(rb"iter_[0-9]{7,18}/(?:\w[\w.-]{0,99}/)?\.?[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}")


class Verb(enum.IntEnum):
    PUT = 1  # the whole file follows, and the reply comes once it is durable
    GET = 2  # the bytes follow the reply


class Frame(NamedTuple):
    verb: Verb
    name: str
    offset: int
    length: int

    def encode(self) -> bytes:
        name = self.name.encode()
        return HEADER.pack(self.verb, len(name), self.offset, self.length) + name


def name_length(header: bytes) -> int:
    return header[1]


def parse_frame(header: bytes, name: bytes) -> Frame:
    """Raises `ValueError`."""
    verb, _, offset, length = HEADER.unpack(header)
    if not _NAME.fullmatch(name) or offset + length > MAX_FILE_BYTES or (verb == Verb.PUT and offset):
        raise ValueError("a malformed frame")
    return Frame(Verb(verb), name.decode(), offset, length)
