"""Finds the arguments that a wrapper knows among those of a call, however the caller passed them."""

import inspect
from typing import Any


def by_position(function: Any, count: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """`args`, with those of the function's first `count` parameters that it takes out of `kwargs`."""
    if len(args) < count and kwargs:
        for name in list(inspect.signature(function).parameters)[len(args) : count]:
            if name not in kwargs:
                break
            args += (kwargs.pop(name),)
    return args


def by_name(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that were given, including those that the function collects in `**kwargs`."""
    signature = inspect.signature(function)
    given = signature.bind(*args, **kwargs).arguments
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            given.update(given.pop(name, {}))
    return given
