"""Unpickling that imports nothing and runs none of the pickle's code."""

import gc
import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from .pickle_bounds import check_bounds

__all__ = ["Inert", "check_bounds", "empty_dict", "gc_paused", "load"]


@contextmanager
def gc_paused() -> Iterator[None]:
    """While many lasting objects are made, the collector scans the whole heap again and again for nothing."""
    restore = gc.enable if gc.isenabled() else gc.disable
    try:
        gc.disable()
        yield
        restore()
    except BaseException:  # Unlike a `finally`, this also runs if an interrupt comes just before the call.
        restore()
        raise


def load(content: bytes, stand_in: Callable[[str, str], object]) -> Any:
    """`stand_in(module, name)` supplies each global. Persistent ids are returned as they are.

    Safe for any bytes after `check_bounds`, if no stand-in copies, hashes or prints what it is given.
    """

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> object:
            found = stand_in(module, name)
            # A pickle could set a function's attributes, but not those of its `__call__`.
            return found.__call__ if isinstance(found, FunctionType) else found

        def persistent_load(self, identity: object) -> object:
            return identity

    return Unpickler(_Whole(content)).load()


def empty_dict() -> dict[object, object]:
    """For `OrderedDict`. `dict` itself would hash whatever pairs it is given."""
    return {}


class Inert:
    """Takes any class's place, and only keeps its attributes."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        # Not a copy, as any number of objects may share one large state.
        if type(state) is dict:
            self.__dict__ = state
        elif type(state) is tuple and len(state) == 2 and type(state[1]) is dict:  # a class with slots
            self.__dict__ = state[0] or state[1]

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def append(self, value: object) -> None:
        pass


class _Whole(io.BytesIO):
    """Read frame by frame, the unpickler skips bytes where an opcode crosses a frame's end, and then runs
    other opcodes than those that were checked."""

    def peek(self, size: int = 0) -> bytes:
        return self.getvalue()[self.tell() :]
