"""The one way in which we change a framework. It imports little, as the switch runs at start-up."""

import functools
import itertools
import operator
import sys
from collections.abc import Callable
from types import FrameType, FunctionType, ModuleType
from typing import Any

# Takes the original, and then the arguments of the call. On a class, the first of those is `self`.
Hook = Callable[..., Any]


def patch(owner: Any, name: str, hook: Hook, *, everywhere: bool = False, stacks: bool = False) -> Any:
    """Make `owner.name(...)` call `hook(original, ...)`, on a module, a class or one instance.

    Patching again replaces the hook, unless the new one `stacks` on it. `everywhere` also reaches the
    modules that have already imported the function, except our own. Returns the original.
    """
    current = require(owner, name)
    kind = _kind_of_method(owner, name)
    if kind is classmethod:
        current = current.__func__
    original = current.__wrapped__ if _is_patch_of(owner, name, current) and not stacks else current
    if isinstance(owner, ModuleType | type):
        patched = _patched_function(owner, name, original, hook)
    else:
        patched = _PatchedMethod(owner, name, original, hook)
    setattr(owner, name, kind(patched) if kind else patched)
    if everywhere:
        _replace_in_modules(current, patched)
    return original


def substitute(module: ModuleType, name: str, stand_in: object) -> None:
    """Give a module another object under `name`, where a hook can't serve, as for a module that it uses."""
    require(module, name)
    setattr(module, name, stand_in)


def caller() -> FrameType:
    """Called by a hook, this returns the frame that called the patched function."""
    return sys._getframe(3)


def require(owner: object, name: str) -> Any:
    """Get an attribute that the framework does not promise to keep."""
    if not hasattr(owner, name):
        from ..errors import FastCkptError

        label = getattr(owner, "__name__", type(owner).__name__)
        raise FastCkptError(f"this version's {label} has no {name}, so fast-ckpt does not fit it")
    return getattr(owner, name)


class _PatchedMethod:
    def __init__(self, owner: object, name: str, original: Any, hook: Hook) -> None:
        self.__wrapped__, self.patch_of, self._hook = original, (owner, name), hook

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._hook(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy of the owner gets the class's own method, and no trace of this package."""
        return getattr, self.patch_of


def _patched_function(owner: object, name: str, original: Any, hook: Hook) -> Any:
    """A real function binds as a method and pickles by name, and `rebound` can copy what it wraps."""

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    vars(patched).update(stock_function=original, patch_of=(owner, name))
    return patched


def _is_patch_of(owner: object, name: str, function: Any) -> bool:
    """Other code's decorator may have copied our attributes, so those alone prove nothing."""
    is_our_function = type(function) is FunctionType and function.__globals__ is globals()
    if not (is_our_function or type(function) is _PatchedMethod):
        return False
    return function.patch_of[0] is owner and function.patch_of[1] == name


def _kind_of_method(owner: object, name: str) -> Any:
    """Returns `staticmethod` or `classmethod` if a class defines `name` as one, and otherwise None."""
    classes = owner.__mro__ if isinstance(owner, type) else ()
    defined = next((vars(each)[name] for each in classes if name in vars(each)), None)
    return type(defined) if type(defined) in (staticmethod, classmethod) else None


def _replace_in_modules(old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        # This first look runs in C, which matters with a few hundred thousand names for each patch.
        has_it = any(map(operator.is_, list(names.values()), itertools.repeat(old)))
        if has_it and not str(names.get("__name__")).startswith("megatron_plugin"):
            for name in [name for name, value in list(names.items()) if value is old]:
                setattr(module, name, new)
