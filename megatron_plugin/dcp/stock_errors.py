"""Errors that a handler written for stock catches too."""

import contextlib
import functools
import traceback
from collections.abc import Iterator
from typing import Any

from torch.distributed.checkpoint import CheckpointException

from ..distributed.ranks import rank
from ..errors import FastCkptError


@contextlib.contextmanager
def like_stock(*others: type[Exception]) -> Iterator[None]:
    """DCP wraps every failure in `CheckpointException`. Ours, and `others`, stay what they are as well."""
    try:
        yield
    except Exception as error:
        if isinstance(error, CheckpointException) or not isinstance(error, (FastCkptError, *others)):
            raise
        kind: Any = type(error)
        both = _also_stocks(kind)
        twin = both.__new__(both, *error.args)
        vars(twin).update(vars(error), original=error)
        raise twin.with_traceback(error.__traceback__) from error.__cause__


@functools.cache
def _also_stocks(kind: type[Exception]) -> Any:
    members = {
        "failures": property(lambda e: {rank(): (e.original, traceback.extract_tb(e.__traceback__))}),
        "__str__": lambda self: str(self.original),
        "__reduce__": lambda self: self.original.__reduce__(),  # this class has no name to import
        "__module__": kind.__module__,
    }
    return type(kind.__name__, (kind, CheckpointException), members)
