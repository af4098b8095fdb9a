"""Checks that a framework has what an adapter replaces or reads, before the adapter changes anything."""

import functools
import importlib
import inspect
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..errors import FastCkptError, describe
from ..util.notices import warn, warn_once
from .rebind import rebound

# What a trainer loses with its adapter. The switch's stand-ins for single calls stay.
NO_ADAPTER = (
    "Its checkpoints have no fallback, keep or local tier, and are fast, verified and timed only where they "
    "go through Megatron Core or DCP"
)


class Need(NamedTuple):
    """A name that we rely on. The fields after `name` describe a function."""

    owner: Any  # an object, or the name of a module
    name: str  # may be dotted
    leading: tuple[str, ...] = ()  # its first parameters, in this order
    parameters: tuple[str, ...] = ()  # others that we read or pass by name
    closed: bool = False  # whether it must have no others, as our replacement could not pass them on
    mentions: tuple[str, ...] = ()  # names that its code must use, or replacing them would do nothing
    rebinds: tuple[str, ...] | None = None  # the globals that we replace, if we run a copy of it
    found: Any = None  # the framework's own function, if we have wrapped it since


def names_in(owner: Any, *names: str) -> list[Need]:
    return [Need(owner, name) for name in names]


def check(framework: str, needs: Iterable[Need]) -> None:
    """Raise an error that names every need which is not met. Every adapter also needs torch's names."""
    from ..util import torch_private

    _check("this torch", [Need(module, name) for module, name in torch_private.NAMES])
    _check(framework, needs)


def inherits(instance: object, base: type, *methods: str) -> bool:
    """Whether `instance` is a `base` whose class leaves these methods as they are."""
    return isinstance(instance, base) and all(
        getattr(type(instance), name, None) is getattr(base, name, ()) for name in methods
    )


def leave_to_framework(cause: Exception | str, consequence: str) -> None:
    """Warn that something does not fit, and which promise is off because of it: once for each promise."""
    if not isinstance(cause, FastCkptError | str):
        cause = f"fast-ckpt does not fit this version of a framework ({describe(cause)})"
    try:
        warn_once(f"{cause}. {consequence}", key=consequence)
    except (ImportError, AttributeError):  # the ranks agree on who warns through a private name of torch
        warn(f"{cause}. {consequence}")


def _check(framework: str, needs: Iterable[Need]) -> None:
    if problems := dict.fromkeys(filter(None, map(_problem, needs))):
        raise FastCkptError(f"fast-ckpt does not fit {framework} ({'; '.join(problems)})")


def _problem(need: Need) -> str | None:
    owner = need.owner
    try:
        owner = importlib.import_module(owner) if isinstance(owner, str) else owner
    except ImportError as error:
        return f"{owner} does not import: {error}"
    try:
        function = need.found or functools.reduce(getattr, need.name.split("."), owner)
    except AttributeError:
        return f"{getattr(owner, '__name__', type(owner).__name__)} has no {need.name}"
    if need.rebinds is not None:
        try:
            rebound(function, **dict.fromkeys(need.rebinds))
        except FastCkptError as error:
            return f"for {need.name}, {error}"
    if unused := [name for name in need.mentions if name not in _names_used_by(function)]:
        return f"{need.name} does not use {', '.join(unused)}"
    return _problem_of_signature(need, function) if need.leading or need.parameters or need.closed else None


def _problem_of_signature(need: Need, function: Any) -> str | None:
    try:
        names = tuple(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return f"{need.name} is not a Python function"
    if names[: len(need.leading)] != need.leading:
        return f"the parameters of {need.name} do not begin with {', '.join(need.leading)}"
    if missing := [name for name in need.parameters if name not in names]:
        return f"{need.name} has no parameter {', '.join(missing)}"
    if need.closed and (unknown := [name for name in names if name not in need.leading + need.parameters]):
        return f"{need.name} has the unknown parameter {', '.join(unknown)}"
    return None


def _names_used_by(function: Any) -> set[str]:
    """Globals, attributes and imports, also in the functions that are defined in it."""
    names: set[str] = set()
    codes = [getattr(inspect.unwrap(function), "__code__", None)]
    for code in codes:
        if isinstance(code, types.CodeType):
            names.update(code.co_names)
            codes.extend(code.co_consts)
    return names
