"""What the adapters of trainers that save plain files have in common."""

import contextlib
import contextvars
import operator
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch

from ..config import FastCkptConfig
from ..patching.fit import NO_ADAPTER, leave_to_framework
from ..patching.rebind import Overlay, rebound
from ..run.checking import CheckedFiles
from ..run.file_step import Returns
from ..run.open_step import open_step
from ..timing.clock import Clock, say_not_asynchronous

A = TypeVar("A")

_checked: contextvars.ContextVar[str | None] = contextvars.ContextVar("checked", default=None)


class Adapters(Generic[A]):
    """Gives each of a trainer's objects one adapter, which must not refer to it.

    The object itself does not change, so it can still be copied and pickled. `attach` raises if it does not
    fit, and the object is then left to its framework, with one warning.
    """

    def __init__(self, attach: Callable[[Any, Clock], A]) -> None:
        self._attach = attach
        self._known: dict[int, A | None] = {}  # by identity, as a subclass need not be hashable

    def of(self, owner: Any, clock: Clock) -> A | None:
        if id(owner) not in self._known:
            weakref.finalize(owner, self._known.pop, id(owner)).atexit = False
            self._known[id(owner)] = None
            try:
                self._known[id(owner)] = self._attach(owner, clock)
            except Exception as error:
                leave_to_framework(error, NO_ADAPTER)
        return self._known[id(owner)]

    def all(self) -> list[A]:
        return [adapter for adapter in list(self._known.values()) if adapter]

    def hook(self, name: str) -> Callable[..., Any]:
        """For `patch`: it sends a method's calls to the adapter's method `name`, if the object has one."""

        def to_adapter(original: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
            if adapter := self._known.get(id(owner)):
                return operator.attrgetter(name)(adapter)(original, owner, *args, **kwargs)
            return original(owner, *args, **kwargs)

        return to_adapter


def with_our_writer(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A hook for a function that calls `torch.save`. Inside a step, a copy of it gets ours instead."""
    if files := open_step():
        original = rebound(original, torch=Overlay(torch, save=files.torch_save))
    return original(*args, **kwargs)


def with_our_reader(function: Any, files: CheckedFiles) -> Any:
    """A copy of a function that calls `torch.load`, which gets the files that have been read already."""
    return rebound(function, torch=Overlay(torch, load=files.torch_load))


def when_to_return(config: FastCkptConfig, obstacle: str | None, default: Returns) -> Returns:
    """`obstacle` says why this save can't be asynchronous."""
    if config.asynchronous == "on" and obstacle:
        say_not_asynchronous(config, obstacle)
    return Returns.COPIED if config.asynchronous == "on" and not obstacle else default


@contextlib.contextmanager
def already_checked(path: Any) -> Iterator[None]:
    """Meanwhile a trainer that this one runs on neither checks nor logs its load of `path`."""
    token = _checked.set(os.path.abspath(path) if path else None)
    try:
        yield
    finally:
        _checked.reset(token)


def is_already_checked(path: Any) -> bool:
    return _checked.get() == os.path.abspath(path)
