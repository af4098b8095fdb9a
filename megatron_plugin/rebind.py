"""Runs a framework's function with some of its global names replaced, for that copy alone."""

import builtins
import types
from collections.abc import Callable
from typing import Any

from .errors import FastCkptError


def rebound(function: Any, *, importer: Callable[..., Any] | None = None, **replacements: Any) -> Any:
    """A copy of `function` that, with the functions defined in it, sees `replacements` as its globals.

    Unlike a patch of the module, no other code or thread notices. `importer` stands in for `__import__`.
    """
    if not isinstance(function, types.FunctionType) or hasattr(function, "__wrapped__"):
        raise FastCkptError(f"{function} is wrapped by other code, so fast-ckpt cannot attach to it")
    if missing := [name for name in replacements if name not in function.__globals__ and name != "open"]:
        raise FastCkptError(
            f"this version of {function.__module__} has no {', '.join(missing)}, so fast-ckpt does not fit it"
        )
    names = function.__globals__ | replacements
    if importer:
        names["__builtins__"] = vars(builtins) | {"__import__": importer}
    copy = types.FunctionType(
        function.__code__, names, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class Overlay:
    """A module or object with a few attributes replaced."""

    def __init__(self, original: object, **replacements: Any) -> None:
        self.__dict__.update(replacements, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
