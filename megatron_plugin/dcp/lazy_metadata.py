"""Torch's `Metadata`, where building all of it would cost more than the save or the load."""

import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp

from ..format.index import Index
from ..util.torch_private import storage_info


class LazyMetadata(dcp.Metadata):
    """It is unpickled from `content()` when it is first looked at, which few callers do."""

    def __init__(self, content: Callable[[], bytes] | None = None) -> None:
        self._content = content

    def __getattribute__(self, name: str) -> Any:
        members = object.__getattribute__(self, "__dict__")
        if name != "__class__" and (content := members.pop("_content", None)):
            members.update(vars(pickle.loads(content())))
        return object.__getattribute__(self, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__new__, (dcp.Metadata,), vars(self)


def listing(index: Index) -> LazyMetadata:
    """Just what `index` lists. Give it a `_content` to make it the whole checkpoint's from then on."""
    metadata, places = LazyMetadata(), {}
    metadata.state_dict_metadata = {key: dcp.BytesStorageMetadata() for key in index.objects}
    for key, (dtype, shape, chunks) in index.tensors.items():
        boxes = [dcp.ChunkStorageMetadata(torch.Size(at), torch.Size(c.sizes)) for at, c in chunks.items()]
        entry = dcp.TensorStorageMetadata(dcp.TensorProperties(dtype), torch.Size(shape), boxes)
        metadata.state_dict_metadata[key] = entry
        places.update({dcp.MetadataIndex(key, at): chunk.extent for at, chunk in chunks.items()})
    places.update({dcp.MetadataIndex(key): extent for key, extent in index.objects.items()})
    metadata.storage_data = {where: storage_info(*extent[:3]) for where, extent in places.items()}
    metadata.storage_meta = dcp.StorageMeta(save_id=index.save_id)
    return metadata
