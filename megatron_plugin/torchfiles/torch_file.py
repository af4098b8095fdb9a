"""The zip that `torch.save` writes, as contents for the save driver."""

import functools
import io
import pickle
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch

from ..distributed.ranks import Ranks
from ..format import tensors
from ..format.container import Member, member_frame, zip_ending
from ..format.layout import Layout, lay_out
from ..saving.checkpointer import Checkpointer
from ..saving.files import SaveSite
from ..saving.plan import Plan, Planning
from ..saving.repeats import DuplicateSaves
from ..stores import Store
from ..util import torch_private
from .one_file import OneFile


def save_torch_file(
    checkpointer: Checkpointer, value: object, store: Store, repeats: DuplicateSaves | None = None
) -> None:
    """Save as `torch.save(value, store.path)` does, on this rank alone, but atomically and durably."""
    started = time.monotonic()
    contents = TorchFileContents(value)  # Out here, what can't be pickled raises what it does under torch.
    checkpointer.clock.phases.plan_s += time.monotonic() - started
    checkpointer.start(lambda: contents, store, Ranks(alone=True), asynchronous=False, repeats=repeats)


class _Pickler(pickle.Pickler):
    """Pickles as `torch.save` does: each storage once, by reference."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.storages: list[torch.UntypedStorage] = []
        self._seen: dict[int, tuple[str, torch.dtype]] = {}

    def persistent_id(self, value: Any) -> object:
        if isinstance(value, torch.storage.TypedStorage):
            (storage, count, storage_class), dtype = torch_private.untyped(value), value.dtype
        elif isinstance(value, torch.UntypedStorage):
            storage, dtype, count, storage_class = value, torch.uint8, value.nbytes(), torch.UntypedStorage
        else:
            return None
        if (identity := torch_private.identity(storage)) not in self._seen:
            self._seen[identity] = (str(len(self.storages)), dtype)
            self.storages.append(storage)
        key, first_dtype = self._seen[identity]
        if dtype != first_dtype and storage.nbytes():
            raise RuntimeError("cannot save tensors that view the same memory as different dtypes")
        return ("storage", storage_class, key, torch.serialization.location_tag(storage), count)


class TorchFileContents:
    """Each storage is a frame. The pickle is in the trailer, so saves of the same tensors share the rest."""

    grouping = "torch.save"

    def __init__(self, value: object) -> None:
        pickler = _Pickler(pickled := io.BytesIO())
        pickler.dump(value)
        small = {"byteorder": sys.byteorder.encode(), "version": b"3\n"}
        members = {name: tensors.from_bytes(content) for name, content in small.items()}
        for key, storage in enumerate(pickler.storages):
            members[f"data/{key}"] = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self._names, self._sources, self._pickle = list(members), list(members.values()), pickled.getvalue()
        self._sizes = [source.nbytes for source in self._sources]

    def files(self, site: SaveSite) -> OneFile:
        return OneFile(site.store, functools.partial(_trailer, self._names, self._pickle))

    def sources(self, plan: Plan) -> list[torch.Tensor] | None:
        return self._sources if plan.signature == self._sizes else None

    def make_plan(self, planning: Planning) -> tuple[Plan, list[torch.Tensor] | None]:
        frames = list(map(member_frame, self._names, self._sizes))
        layout = lay_out(frames, 1, planning.resources.block_size)
        return Plan(self._sizes, planning.context, [], [], layout), self._sources


def _trailer(names: list[str], pickled: bytes, layout: Layout, crcs: Sequence[int]) -> bytes:
    members = [
        Member(name, offset, frame.nbytes, crc)
        for name, (_, offset), frame, crc in zip(names, layout.places, layout.frames, crcs, strict=True)
    ]
    return zip_ending(members, layout.nbytes, "data.pkl", pickled)
