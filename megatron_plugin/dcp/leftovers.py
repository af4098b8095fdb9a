"""Removes the files of a `dcp.save` that fails on another rank, of which DCP tells a writer nothing."""

import collections
import contextlib

from ..stores import Store
from ..util.torch_private import rendezvous_store

_uses = collections.Counter[int]()


class Leftovers:
    """A rank lists its files, then looks for a failure. A failing one does the reverse, so one sees both."""

    def __init__(self, store: Store, token: int | None) -> None:
        """`token` is the same on all ranks, and None for a rank alone. A cached plan repeats it."""
        self._store, self._key = store, None
        if token is not None:
            _uses[token] += 1
            self._key = f"fast_ckpt/files/{token}/{_uses[token]}"

    def add(self, names: list[str]) -> None:
        if self._key:
            rendezvous_store().append(self._key, "".join(f"{name}/" for name in names))
            if rendezvous_store().check([f"{self._key}/failed"]):
                self._remove(names)

    def remove_all(self) -> None:
        if self._key:
            with contextlib.suppress(RuntimeError):  # the first failure is the one to report
                rendezvous_store().set(f"{self._key}/failed", "")
                rendezvous_store().append(self._key, "")
                self._remove(rendezvous_store().get(self._key).decode().split("/")[:-1])

    def forget(self) -> None:
        if self._key:
            with contextlib.suppress(RuntimeError):  # not every store can delete
                rendezvous_store().delete_key(self._key)

    def _remove(self, names: list[str]) -> None:
        for name in names:
            self._store.remove(name)
