"""The zip that `torch.save` writes, as contents for the save driver."""

import functools
import io
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import torch

from ..format import tensors
from ..format.container import Member, member_frame, zip_ending
from ..format.layout import FileEnding, Layout, lay_out
from ..saving.checkpointer import Checkpointer
from ..saving.plan import Plan, Planning
from ..saving.repeats import DuplicateSaves
from ..stores import Store
from ..util import torch_private
from .contents import FileContents, save_alone
from .one_file import Ending


def save_torch_file(
    checkpointer: Checkpointer, value: object, store: Store, repeats: DuplicateSaves | None = None
) -> None:
    """Save as `torch.save(value, store.path)` does, on this rank alone, but atomically and durably."""
    save_alone(checkpointer, lambda: TorchFileContents(value), store, repeats)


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


class TorchFileContents(FileContents):
    """Each storage is a frame. The pickle is in the trailer, so saves of the same tensors share the rest."""

    grouping = "torch.save"

    def __init__(self, value: object) -> None:
        pickler = _Pickler(pickled := io.BytesIO())
        pickler.dump(value)
        small = {"byteorder": sys.byteorder.encode(), "version": b"3\n"}
        members = {name: tensors.from_bytes(content) for name, content in small.items()}
        for key, storage in enumerate(pickler.storages):
            members[f"data/{key}"] = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self._names, self._pickle = list(members), pickled.getvalue()
        super().__init__(list(members.values()), [source.nbytes for source in members.values()])

    def make_plan(self, planning: Planning) -> tuple[Plan, list[torch.Tensor] | None]:
        frames = [
            member_frame(name, source.nbytes) for name, source in zip(self._names, self._sources, strict=True)
        ]
        layout = lay_out(frames, 1, planning.resources.block_size)
        return Plan(self._signature, planning.context, [], [], layout), self._sources

    def _ending(self) -> Ending:
        return functools.partial(_trailer, self._names, self._pickle)


def _trailer(names: list[str], pickled: bytes, layout: Layout, crcs: Sequence[int]) -> FileEnding:
    members = [
        Member(name, offset, frame.nbytes, crc)
        for name, (_, offset), frame, crc in zip(names, layout.places, layout.frames, crcs, strict=True)
    ]
    return FileEnding(layout.nbytes, zip_ending(members, layout.nbytes, "data.pkl", pickled))
