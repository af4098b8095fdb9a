"""The part of Multi-Storage Client's interface that Megatron's checkpoint code uses, over our stores.

Megatron reads and writes its small files itself, and reaches a URL only through that interface.
"""

import contextlib
import contextvars
import fnmatch
import functools
import os
import pathlib
import shutil
import types
from collections.abc import Callable, Iterator
from typing import IO, Any

import torch

from ..errors import ConfigError
from ..format.metadata import METADATA
from ..patching.rebind import Overlay
from ..saving.deferred import Task
from ..stores import Store, bucket_at, why_unserved
from ..stores.streams import open_in
from ..util.paths import absolute, is_url, parent_and_name

_later: contextvars.ContextVar[list[Task] | None] = contextvars.ContextVar("later", default=None)


@contextlib.contextmanager
def uploading_later(tasks: list[Task]) -> Iterator[None]:
    """Meanwhile, a file that this thread writes to a bucket is not sent, but becomes one of these tasks."""
    token = _later.set(tasks)
    try:
        yield
    finally:
        _later.reset(token)


class BucketPath:
    def __init__(self, store: Store) -> None:
        self.store, self.name = store, parent_and_name(store.path)[1]

    def __fspath__(self) -> str:
        return self.store.path

    __str__ = __fspath__

    def joinpath(self, *names: str) -> "BucketPath":
        return BucketPath(self.store.child(os.path.join(*names)))

    __truediv__ = joinpath

    @property
    def parent(self) -> "BucketPath":
        return BucketPath(bucket_at(parent_and_name(self.store.path)[0], self.store.timeout) or self.store)

    def exists(self) -> bool:
        return self.store.exists("")

    def is_dir(self) -> bool:
        # A checkpoint is known without a listing of every rank's objects.
        return self.store.exists(METADATA) or self.store.entries() is not None

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir()

    def iterdir(self) -> Iterator["BucketPath"]:
        return map(self.joinpath, self.store.entries() or ())

    def glob(self, pattern: str) -> list["BucketPath"]:
        return [path for path in self.iterdir() if fnmatch.fnmatchcase(path.name, pattern)]

    def mkdir(self, *args: Any, **kwargs: Any) -> None:
        """A bucket has no empty directories."""

    def open(self, mode: str = "r", **options: Any) -> IO[Any]:
        folder: Any = (store := self.parent.store)
        if (tasks := _later.get()) is not None:
            folder = Overlay(store, write=lambda *file: tasks.append(functools.partial(store.write, *file)))
        return open_in(folder, self.name, mode, **options)

    def delete(self) -> None:
        (folder := self.parent.store).retire(self.name)
        for error in folder.reclaim():
            raise error


def client_like(real_client: Callable[[], Any], timeout: float) -> Any:
    """Other paths go to `real_client()`, or where that is None to Python's own functions."""

    def either(in_bucket: Callable[..., Any], name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
        def call(path: Any, *args: Any, **kwargs: Any) -> Any:
            is_path = isinstance(path, str | os.PathLike)
            if is_path and (store := bucket_at(path, timeout)):
                return in_bucket(BucketPath(store), *args, **kwargs)
            if real := real_client():
                for part in name.split("."):
                    real = getattr(real, part)
                return real(path, *args, **kwargs)
            if is_path and is_url(path):
                raise ConfigError(why_unserved(path))
            return plain(path, *args, **kwargs)

        return call

    def save(value: object, path: Any, *args: Any, **kwargs: Any) -> None:
        if not (isinstance(path, str | os.PathLike) and (store := bucket_at(path, timeout))):
            return (real_client().torch if real_client() else torch).save(value, path, *args, **kwargs)
        with BucketPath(store).open("wb") as file:
            torch.save(value, file, *args, **kwargs)

    def load(path: BucketPath, *args: Any, **kwargs: Any) -> Any:
        with path.open("rb") as file:
            return torch.load(file, *args, **kwargs)

    def glob(pattern: BucketPath) -> list[str]:
        return [absolute(path) for path in pattern.parent.glob(pattern.name)]

    is_dir = either(lambda path, **_: path.is_dir(), "os.path.isdir", lambda path, **_: os.path.isdir(path))
    paths = Overlay(
        os.path,
        exists=either(BucketPath.exists, "os.path.exists", os.path.exists),
        isfile=either(BucketPath.is_file, "os.path.isfile", os.path.isfile),
        isdir=is_dir,
    )
    return types.SimpleNamespace(
        os=Overlay(os, path=paths, makedirs=either(BucketPath.mkdir, "os.makedirs", os.makedirs)),
        path_isdir=is_dir,
        open=either(BucketPath.open, "open", open),
        Path=either(lambda path: path, "Path", pathlib.Path),
        glob=either(glob, "glob", _glob),
        delete=either(lambda path, **_: path.delete(), "delete", _delete),
        torch=Overlay(torch, save=save, load=either(load, "torch.load", torch.load)),
    )


def _glob(pattern: str) -> list[str]:
    folder, name = os.path.split(pattern)
    return list(map(str, pathlib.Path(folder).glob(name)))


def _delete(path: str, recursive: bool = False) -> None:
    shutil.rmtree(path) if recursive and os.path.isdir(path) else os.unlink(path)
