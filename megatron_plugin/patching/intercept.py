"""Takes the place of a method on one object, and leaves its class alone."""

from collections.abc import Callable
from typing import Any

from ..errors import FastCkptError


class _Interception:
    def __init__(self, owner: object, name: str, original: Any, replacement: Callable[..., Any]) -> None:
        self.__wrapped__ = original
        self._owner, self._name, self._replacement = owner, name, replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy of the owner gets the class's own method, and no trace of this package."""
        return getattr, (self._owner, self._name)


def intercept(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    """`owner.name(...)` becomes `replacement(original, ...)`. Doing it again replaces the replacement."""
    original = require(owner, name)
    if isinstance(original, _Interception):
        original = original.__wrapped__
    setattr(owner, name, _Interception(owner, name, original, replacement))


def require(owner: object, name: str) -> Any:
    """An attribute that the framework does not promise to keep."""
    if not hasattr(owner, name):
        label = getattr(owner, "__name__", type(owner).__name__)
        raise FastCkptError(f"this version's {label} has no {name}, so fast-ckpt does not fit it")
    return getattr(owner, name)


def inherits(instance: object, base: type, *methods: str) -> bool:
    """Whether `instance` is a `base` whose class leaves these methods as they are."""
    return isinstance(instance, base) and all(
        getattr(type(instance), name, None) is getattr(base, name, ()) for name in methods
    )
