"""Runs a framework's function with some of its global names replaced, for that copy alone."""

import builtins
import contextlib
import types
from collections.abc import Callable
from typing import Any

from ..errors import FastCkptError


def rebound(function: Any, *, importer: Callable[..., Any] | None = None, **replacements: Any) -> Any:
    """A copy of `function` that, with the functions defined in it, sees `replacements` as its globals.

    Unlike a patch of the module, no other code or thread notices. `importer` stands in for `__import__`.
    """
    if hasattr(function, "__wrapped__"):  # a decorator's function, which gets a copy of what it wraps
        cells, at = _closure_of(function)
        cells[at] = types.CellType(rebound(function.__wrapped__, importer=importer, **replacements))
        return _copy(function, function.__globals__, tuple(cells))
    if not isinstance(function, types.FunctionType):
        raise _cannot_attach(function)
    if missing := [name for name in replacements if name not in function.__globals__ and name != "open"]:
        raise FastCkptError(f"this version of {function.__module__} has no {', '.join(missing)}")
    names = function.__globals__ | replacements
    if importer:
        names["__builtins__"] = vars(builtins) | {"__import__": importer}
    return _copy(function, names, function.__closure__)


def _closure_of(decorated: Any) -> tuple[list[types.CellType], int]:
    """Its cells, and which of them holds the function that it wraps."""
    cells = list(decorated.__closure__ or ()) if type(decorated) is types.FunctionType else []
    for at, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # an empty cell
            if cell.cell_contents is decorated.__wrapped__:
                return cells, at
    raise _cannot_attach(decorated)


def _copy(function: Any, names: dict[str, Any], closure: Any) -> Any:
    copy = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _cannot_attach(function: object) -> FastCkptError:
    return FastCkptError(f"{function} is wrapped by other code, so fast-ckpt cannot attach to it")


class Overlay:
    """A module or object with a few attributes replaced."""

    def __init__(self, original: object, **replacements: Any) -> None:
        self.__dict__.update(replacements, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, value)
