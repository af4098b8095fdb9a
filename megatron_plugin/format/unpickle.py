"""Unpickling that imports nothing and runs none of the pickle's code."""

import gc
import io
import pickle
import pickletools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def gc_paused() -> Iterator[None]:
    """While many lasting objects are made, the collector scans the whole heap again and again for nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def check_bounds(content: bytes) -> None:
    """Refuse lengths and memo indexes that would make the unpickler allocate more than the pickle holds."""
    for opcode, argument, _ in pickletools.genops(content):
        if opcode.name in ("PUT", "BINPUT", "LONG_BINPUT", "FRAME") and int(argument or 0) > len(content):
            raise pickle.UnpicklingError(f"{opcode.name} {argument} is beyond the pickle's size")


def load(content: bytes, stand_in: Callable[[str, str], object]) -> Any:
    """`stand_in(module, name)` supplies each global. Persistent ids are returned as they are."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> object:
            return stand_in(module, name)

        def persistent_load(self, identity: object) -> object:
            return identity

    return Unpickler(io.BytesIO(content)).load()
