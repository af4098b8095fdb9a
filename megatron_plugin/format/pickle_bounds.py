"""Refuses a pickle that would crash or stall the unpickler, before the unpickler sees it.

Hashing a tuple recurses without a check, and visits a shared member once per use. So this walks the opcodes
with a weight in place of each value: its depth in tuples in the high bits, and in the low bits the number of
values that hashing it visits. Lists and dicts can't be hashed, and are freed without recursion: they weigh 1.
"""

import io
import pickletools
import re
from pickle import UnpicklingError
from typing import Any

MAX_DEPTH = 100
MAX_TUPLE_VALUES = 1_000_000
# The hashes of tuples and of large numbers can be made to collide, which makes filling a dict quadratic.
MAX_KEY_VALUES = 50_000
MAX_NUMBER_BITS = 2048
MAX_ARGUMENTS_PER_BYTE = 8

_LEVEL = 1 << 64
_VALUES = _LEVEL - 1
_TOO_HEAVY = (MAX_DEPTH + 1) * _LEVEL
_NUMBER = 3
_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_KEEP_THEIR_TARGET = ("APPEND", "APPENDS", "SETITEM", "ADDITEMS", "BINPERSID", "READONLY_BUFFER")
_CALLS = ("STACK_GLOBAL", "NEWOBJ_EX", "INST", "OBJ")
_KEY_STEPS = {"SETITEM": 2, "DICT": 2, "ADDITEMS": 1, "FROZENSET": 1}

_COUNTED = [rb"\x%02x.{%d}" % (length, length) for length in range(256)]
_TEXT = rb"\x8c(?:%s)" % b"|".join(_COUNTED)
_PARTS = {
    b"frame": rb"(?:\x95.{8})?",
    b"text": _TEXT,
    b"long": rb"\x8a(?:%s)" % b"|".join(_COUNTED[:8]),  # short enough to be its own hash
    b"atom": rb"(?:(?:h.|j....|K.|M..|%s\x94)(?:\x95.{8})?)" % _TEXT,
}
_USUAL = re.compile(
    rb"""(?: (?:
        h. | K.  # BINGET, BININT1
        | [\x85-\x87t]\x94 (?: \x85\x94R | %(frame)s (?:\x85\x94 %(frame)s)? [Rb] )  # a tuple, used at once
        | j.... | M.. | J.... | \x95.{8} | %(long)s  # LONG_BINGET, BININT2, BININT, FRAME, LONG1
        | \x8c\x0cplanner_data\x94 %(frame)s }\x94 (?:  # its names, each with a tuple of atoms
            %(frame)s u?\(? %(atom)s
            (?: \( %(atom)s++ t | %(atom)s (?: \x85 | %(atom)s (?: \x86 | %(atom)s \x87 ) ) ) \x94
        )*+
        | %(text)s
    ) [\x94()\x81}\]ubsaeNR\x88\x89\x93]*+ ){0,10000}+"""  # in steps, as a match keeps the GIL
    % _PARTS,
    re.DOTALL | re.VERBOSE,
)


def is_usual(content: bytes) -> bool:
    """Whether it has only the opcodes of a real `.metadata`. Over ten times as fast as `check_bounds`.

    Neither damage nor a pickled nest of tuples passes, but a pickle that was written to pass can.
    """
    at = 2
    while (step := _USUAL.match(content, at)) and step.end() > at:
        at = step.end()
    return content[:2] in (b"\x80\x04", b"\x80\x05") and content[at : at + 1] == b"."


def check_bounds(content: bytes) -> None:
    """Raises `UnpicklingError`, naming the limit. Time and memory are linear in the pickle's size."""
    try:
        _Walk(content).run()
    except (IndexError, KeyError, ValueError) as error:
        raise UnpicklingError(f"the pickle is cut short or malformed ({str(error)[:100]})") from None


class _Walk:
    def __init__(self, content: bytes) -> None:
        self.content, self.stream = content, io.BytesIO(content)
        self.stack: list[int] = []
        self.marks: list[int] = []
        self.memo: list[int] = []
        self.key_values = self.arguments = self.put_slots = 0
        self.memo_has_gaps = False

    def run(self) -> None:
        """A large `.metadata` has 20 million opcodes, so its usual ones are inline, the commonest first."""
        content, stack, marks, memo = self.content, self.stack, self.marks, self.memo
        at = arguments = 0
        while True:
            code = content[at]
            at += 1
            if code == 0x94:  # MEMOIZE
                memo.append(stack[-1])
            elif code == 0x68:  # BINGET
                stack.append(memo[content[at]])
                at += 1
            elif code < 0x60:
                if code == 0x4B:  # BININT1
                    stack.append(1)
                    at += 1
                elif code == 0x4A:  # BININT
                    stack.append(_NUMBER)
                    at += 4
                elif code == 0x52:  # REDUCE, which may return what it is given
                    stack[-1] = weight = stack.pop()
                    arguments += weight & _VALUES
                elif code == 0x28:  # MARK
                    marks.append(len(stack))
                elif code == 0x29:  # EMPTY_TUPLE
                    stack.append(1)
                elif code == 0x4D:  # BININT2
                    stack.append(1)
                    at += 2
                elif code == 0x2E:  # STOP
                    return self._finish(arguments)
                else:
                    at = self._step(code, at)
            elif code < 0x80:
                if code == 0x7D:  # EMPTY_DICT
                    stack.append(1)
                elif code == 0x75:  # SETITEMS
                    start = marks.pop()
                    keys = stack[start::2]
                    del stack[start:]
                    if sum(keys) > len(keys):
                        self._hash(keys)
                elif code == 0x62:  # BUILD
                    stack.pop()
                elif code == 0x6A:  # LONG_BINGET
                    stack.append(memo[int.from_bytes(content[at : at + 4], "little")])
                    at += 4
                else:
                    at = self._step(code, at)
            elif code == 0x81:  # NEWOBJ
                stack[-1] = weight = stack.pop()
                arguments += weight & _VALUES
            elif code == 0x85 and stack[-1] < 2 * _LEVEL and stack[-1] & _VALUES < 100:  # a small TUPLE1
                stack[-1] += _LEVEL + 1
            elif code == 0x86 and (weight := stack[-1] + stack[-2]) < 100:  # a flat TUPLE2
                stack.pop()
                stack[-1] = weight + _LEVEL + 1
            elif 0x85 <= code <= 0x87:  # TUPLE1 to TUPLE3
                stack[0x84 - code :] = [_tuple(stack[0x84 - code :])]
            elif code == 0x8C or code == 0x8A:  # SHORT_BINUNICODE, LONG1
                stack.append(1 if code == 0x8C else _NUMBER + content[at] // 16)
                at += 1 + content[at]
            elif code == 0x88 or code == 0x89:  # NEWTRUE, NEWFALSE
                stack.append(1)
            else:
                at = self._step(code, at)

    def _step(self, code: int, at: int) -> int:
        """Any other opcode, by the standard library's description of it. Returns where the next one is."""
        opcode, stack = _OPCODES[code], self.stack
        name = opcode.name
        self.stream.seek(at)
        argument: Any = opcode.arg.reader(self.stream) if opcode.arg else None
        if name in ("PUT", "BINPUT", "LONG_BINPUT", "GET", "FRAME"):
            self._use_index(name, argument)
        elif name == "DUP":
            stack.append(stack[-1])
        elif name == "POP" and self.marks[-1:] == [len(stack)]:
            self.marks.pop()
        else:
            keeps = name in _KEEP_THEIR_TARGET
            if pickletools.markobject in opcode.stack_before:
                start = self.marks.pop()
            else:
                start = max(0, len(stack) - len(opcode.stack_before) + keeps)
            operands = stack[start:]
            del stack[start:]
            if name in _KEY_STEPS:
                self._hash(operands[:: _KEY_STEPS[name]])
            if name in ("TUPLE", "FROZENSET", *_CALLS):
                stack.append(_tuple(operands) if name != "STACK_GLOBAL" else 1)
                self.arguments += sum(operands) & _VALUES if name in _CALLS else 0
            elif opcode.stack_after and not keeps:
                stack.append(_plain(argument))
        return self.stream.tell()

    def _use_index(self, name: str, index: int) -> None:
        # The unpickler allocates by these before it reads.
        if not 0 <= index <= max(len(self.content), 255):
            raise UnpicklingError(f"{name} {index} is beyond the pickle's size")
        if name == "GET":
            self.stack.append(self.memo[index])
        elif name != "FRAME":
            added = max(0, index + 1 - len(self.memo))
            self.memo += [0] * added
            self.memo[index] = self.stack[-1]
            self.put_slots += added
            self.memo_has_gaps |= added > 1

    def _hash(self, keys: list[int]) -> None:
        self.key_values += sum(weight & _VALUES for weight in keys if weight > 1)
        if self.key_values > MAX_KEY_VALUES:
            raise UnpicklingError(
                f"its keys that are tuples, large numbers or long texts exceed the limit of "
                f"{MAX_KEY_VALUES:,} values"
            )

    def _finish(self, arguments: int) -> None:
        # After a gap, MEMOIZE overwrites a slot in the unpickler's memo, and the weights would be wrong.
        if self.memo_has_gaps and self.put_slots < len(self.memo):
            raise UnpicklingError("the pickle numbers its memo in two ways")
        limit = MAX_TUPLE_VALUES + MAX_ARGUMENTS_PER_BYTE * len(self.content)
        if self.arguments + arguments > limit:
            raise UnpicklingError(f"its calls exceed the limit of {limit:,} arguments for its size")


def _tuple(members: list[int]) -> int:
    values = (sum(members) & _VALUES) + 1
    if values > MAX_TUPLE_VALUES:
        raise UnpicklingError(
            f"a tuple exceeds the limit of {MAX_TUPLE_VALUES:,} values, counting each use of a shared one"
        )
    weight = (max(members, default=0) | _VALUES) + 1 + values
    if weight >= _TOO_HEAVY:
        raise UnpicklingError(f"tuples are nested beyond the limit of {MAX_DEPTH} levels")
    return weight


def _plain(value: object) -> int:
    if isinstance(value, str | bytes | bytearray):
        return 1 + len(value) // 1024
    if isinstance(value, int) and value.bit_length() > MAX_NUMBER_BITS:
        raise UnpicklingError(f"a number exceeds the limit of {MAX_NUMBER_BITS} bits")
    return _NUMBER if isinstance(value, int | float) else 1
