"""`torch.save` of a whole object through our writer: one file, bounded memory, atomic."""

import contextlib
import io
import os
import pickle
import sys
from collections.abc import Sequence
from typing import Any

import torch

from ..engine.resources import IoResources
from ..engine.write_job import WriteJob, write_now
from ..format import tensors
from ..format.container import Member, member_frame, zip_ending
from ..format.layout import lay_out
from ..stores import files
from ..stores.claims import claimed_temporary
from ..stores.posix import PosixStore
from ..util import torch_private
from ..util.threads import within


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


class TorchFile:
    """What `torch.save(value, path)` would write. The pickle comes last, so the rest suits a clone too."""

    def __init__(self, value: object, path: str, resources: IoResources) -> None:
        self._pickle = io.BytesIO()
        pickler = _Pickler(self._pickle)
        pickler.dump(value)
        small = {"byteorder": sys.byteorder.encode(), "version": b"3\n"}
        members = {name: tensors.from_bytes(content) for name, content in small.items()}
        for key, storage in enumerate(pickler.storages):
            members[f"data/{key}"] = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self._names, self.sources, self.resources = list(members), list(members.values()), resources
        self.store = PosixStore(os.path.dirname(path) or ".", resources.config.timeout)
        self.path, self.target = self.store.path_of(os.path.basename(path)), resources.target(self.store)
        frames = [member_frame(name, len(source)) for name, source in members.items()]
        self.layout = lay_out(frames, 1, resources.block_size)
        self.status: os.stat_result | None = None  # once it is published

    def write(self) -> WriteJob:
        """Durably. An old file stays until the new one is whole."""
        with self.temporary() as temporary:
            names = [os.path.basename(temporary)]
            job = write_now(self.resources, self.layout, self.sources, self.store, self.target, names)
            self.publish(temporary, job.snapshot.crcs)
        return job

    def temporary(self) -> contextlib.AbstractContextManager[str]:
        """A name to write to before `publish`. If this process is killed, a later save removes the file."""
        return claimed_temporary(self.path, self.store.timeout)

    def publish(self, temporary: str, crcs: Sequence[int]) -> None:
        """Complete a file that holds all of `layout`, and give it its name."""
        members = [
            Member(name, offset, frame.nbytes, crc)
            for name, (_, offset), frame, crc in zip(
                self._names, self.layout.places, self.layout.frames, crcs, strict=True
            )
        ]
        ending = zip_ending(members, self.layout.nbytes, "data.pkl", self._pickle.getvalue())
        self.status = within(self.store.timeout, self.path, lambda: _publish(temporary, ending, self.path))


def _publish(temporary: str, ending: bytes, path: str) -> os.stat_result:
    try:
        # Not "ab", which would make a file that is gone anew, with nothing but its ending.
        with files.naming(temporary), open(temporary, "r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(ending)
            file.flush()
            with contextlib.suppress(OSError):
                file.truncate()  # XFS would keep as much again in reserve behind an append
            os.fsync(file.fileno())
            status = os.fstat(file.fileno())
        files.publish(temporary, path)
    except BaseException:
        files.remove(temporary)
        raise
    files.sync_ancestors(path)
    return status
