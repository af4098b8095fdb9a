"""Removes entries from a `torch.save` dict by rewriting its opcodes, so that none of its code runs."""

import io
import pickle
import pickletools
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field

from .archive import in_memory
from .pickle_bounds import check_bounds

_CHANGE_THEIR_TARGET = ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS", "BUILD")
# They promise torch's own placement of the members.
_LAYOUT_MEMBERS = (".format_version", ".storage_alignment")


@dataclass(eq=False, slots=True)
class _Step:
    """One opcode, with the values that it takes from the stack."""

    name: str
    code: bytes
    argument: object
    operands: list["_Value"]
    after_mark: bool


@dataclass(eq=False, slots=True)
class _Value:
    made_by: _Step
    changes: list[_Step] = field(default_factory=list)
    is_shared: bool = False


def without_entries(container: bytes, unwanted: Callable[[str], bool]) -> tuple[bytes, list[str]]:
    """The container without those keys and their tensors, and the keys. A malformed one may raise anything.

    It holds a dict or, as Megatron's common state does, a list of dicts.
    """
    archive = in_memory(container)
    archive.check()
    members = {name: container[at : at + nbytes] for name, (at, nbytes, _) in archive.records.items()}
    check_bounds(members["data.pkl"])
    protocol, root = _parse(members["data.pkl"])
    is_list = root.made_by.name == "EMPTY_LIST"
    dicts = [item for change in root.changes for item in change.operands] if is_list else [root]
    removed = [key for value in dicts for key in _remove(value, unwanted)]
    if not removed:
        return container, []
    writer = _Writer(protocol)
    writer.value(root)
    members["data.pkl"] = bytes(writer.content + pickle.STOP)
    with zipfile.ZipFile(result := io.BytesIO(), "w") as output:
        for name, content in members.items():
            if name not in _LAYOUT_MEMBERS and (not name.startswith("data/") or name in writer.storages):
                output.writestr(zipfile.ZipInfo(f"archive/{name}"), content)
    return result.getvalue(), removed


def _remove(value: _Value, unwanted: Callable[[str], bool]) -> list[str]:
    removed = []
    for change in value.changes:
        if change.name in ("SETITEM", "SETITEMS"):
            pairs, change.operands = zip(change.operands[::2], change.operands[1::2], strict=True), []
            for key, item in pairs:
                if "UNICODE" in key.made_by.name and unwanted(text := str(key.made_by.argument)):
                    removed.append(text)
                else:
                    change.operands += [key, item]
    value.changes = [change for change in value.changes if change.operands]
    return removed


def _parse(content: bytes) -> tuple[bytes, _Value]:
    stream, protocol = io.BytesIO(content), b""
    stack: list[_Value] = []
    marks: list[int] = []
    memo: dict[object, _Value] = {}
    for opcode, argument, position in pickletools.genops(stream):
        name, code = opcode.name, content[position : stream.tell()]
        if name == "PROTO":
            protocol = code
        elif name == "MARK":
            marks.append(len(stack))
        elif name == "MEMOIZE" or name.endswith("PUT"):
            memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument])
            stack[-1].is_shared = True
        elif name in ("POP", "POP_MARK", "DUP"):
            raise pickle.UnpicklingError("it holds a tuple or an object that is made from itself")
        elif name not in ("FRAME", "STOP"):
            changes, after_mark = name in _CHANGE_THEIR_TARGET, pickletools.markobject in opcode.stack_before
            start = marks.pop() if after_mark else len(stack) - len(opcode.stack_before) + changes
            step = _Step(name, code, argument, stack[start:], after_mark)
            del stack[start:]
            if changes:
                stack[-1].changes.append(step)
            else:
                stack.append(_Value(step))
    return protocol, stack[-1]


class _Writer:
    """A value that the removed entries shared with the others is made where it is first needed."""

    def __init__(self, protocol: bytes) -> None:
        self.content = bytearray(protocol)
        self.storages: set[str] = set()
        self._memo: dict[_Value, bytes] = {}

    def value(self, value: _Value) -> None:
        if value in self._memo:
            self.content += pickle.LONG_BINGET + self._memo[value]
            return
        self._step(value.made_by)
        if value in self._memo:
            raise pickle.UnpicklingError("it holds a tuple or an object that is made from itself")
        if value.is_shared:
            self._memo[value] = struct.pack("<I", len(self._memo))
            self.content += pickle.LONG_BINPUT + self._memo[value]
        for change in value.changes:
            self._step(change)

    def _step(self, step: _Step) -> None:
        if step.name == "BINPERSID":  # ("storage", its class, its key, ...)
            self.storages.add(f"data/{step.operands[0].made_by.operands[2].made_by.argument}")
        self.content += pickle.MARK * step.after_mark
        for operand in step.operands:
            self.value(operand)
        self.content += step.code
