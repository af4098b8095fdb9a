"""`torch.save` of a whole object through our writer: one file, bounded memory, atomic."""

import io
import os
import pickle
import sys
from typing import Any

import torch

from .. import torch_private
from ..format import tensors
from ..format.container import Member, central_directory, member_frame
from ..format.layout import lay_out
from ..stores import files
from ..stores.posix import PosixStore
from ..threads import within
from .resources import IoResources
from .write_job import WriteJob, write_now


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


def save_file(value: object, path: str, resources: IoResources) -> WriteJob:
    """Write what `torch.save(value, path)` would, durably. An old file stays until the new one is whole."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer)
    pickler.dump(value)
    small = {"data.pkl": buffer.getvalue(), "byteorder": sys.byteorder.encode(), "version": b"3\n"}
    sources = {name: tensors.from_bytes(content) for name, content in small.items()}
    for key, storage in enumerate(pickler.storages):
        sources[f"data/{key}"] = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)

    store = PosixStore(os.path.dirname(path) or ".", resources.config.timeout)
    path, target = store.path_of(os.path.basename(path)), resources.target(store)
    frames = [member_frame(name, len(source)) for name, source in sources.items()]
    layout = lay_out(frames, 1, resources.block_size)
    temporary = files.temporary_name(path)
    job = write_now(resources, layout, list(sources.values()), store, target, [os.path.basename(temporary)])
    members = [
        Member(name, offset, frame.nbytes, crc)
        for name, (_, offset), frame, crc in zip(
            sources, layout.places, frames, job.snapshot.crcs, strict=True
        )
    ]
    within(store.timeout, path, lambda: _publish(temporary, central_directory(members, layout.nbytes), path))
    return job


def _publish(temporary: str, ending: bytes, path: str) -> None:
    try:
        with files.naming(temporary), open(temporary, "ab") as file:
            file.write(ending)
            file.flush()
            os.fsync(file.fileno())
        files.publish(temporary, path)
    except BaseException:
        files.remove(temporary)
        raise
    files.sync_ancestors(path)
