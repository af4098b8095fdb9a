"""What `.metadata` holds besides the index, and a new `.metadata` for some of its items."""

from collections.abc import Callable
from typing import NamedTuple

from torch.distributed.checkpoint import metadata as dcp

from ..util.torch_private import storage_info
from . import unpickle
from .index import Extent, Index, is_shape
from .metadata import MetadataImage, new_storage_meta

_ORIGINAL_SHAPE = "nd_reformulated_orig_global_shape"
_MAX_DEPTH = 256


class Annotations(NamedTuple):
    paths: dict[str, tuple[str | int, ...]] | None  # each key's place in the nested state dict
    # Up to megatron-core 0.15, a tensor of shape [X, Y] in flattened shards of [x, y] is stored with the
    # shape [X / x, Y / y, x * y]. These are the real shapes.
    real_shapes: dict[str, tuple[int, ...]]


def parse_annotations(content: bytes) -> Annotations:
    """Only for bytes that `parse_index` has accepted as untrusted."""

    def stand_in(module: str, name: str) -> object:
        return (lambda sizes: sizes) if (module, name) == ("torch", "Size") else unpickle.Inert

    with unpickle.gc_paused():
        found = vars(unpickle.load(content, stand_in))
    paths, shapes = found.get("planner_data"), found.get("mcore_data")
    return Annotations(
        {key: path for key, path in paths.items() if _is_path(path)} if type(paths) is dict else None,
        {
            key: data[_ORIGINAL_SHAPE]
            for key, data in (shapes.items() if type(shapes) is dict else ())
            if type(data) is dict and is_shape(data.get(_ORIGINAL_SHAPE))
        },
    )


def new_metadata(index: Index, annotations: Annotations, moved: Callable[[Extent], Extent]) -> bytes:
    """Lists all of `index`, each item where it has `moved`."""
    with unpickle.gc_paused():
        tensors = {
            key: entry._replace(
                chunks={at: c._replace(extent=moved(c.extent)) for at, c in entry.chunks.items()}
            )
            for key, entry in index.tensors.items()
        }
        places = [(dcp.MetadataIndex(key), storage_info(*moved(at)[:3])) for key, at in index.objects.items()]
        metadata = dcp.Metadata({key: dcp.BytesStorageMetadata() for key in index.objects})
        (paths, shapes), keys = annotations, tensors.keys() | index.objects.keys()
        if paths is not None:
            metadata.planner_data = {key: path for key, path in paths.items() if key in keys}
        if shapes:
            vars(metadata)["mcore_data"] = {
                key: {_ORIGINAL_SHAPE: shape} for key, shape in shapes.items() if key in keys
            }
        return MetadataImage(metadata, places, tensors).content(new_storage_meta())


def _is_path(path: object) -> bool:
    return type(path) is tuple and len(path) <= _MAX_DEPTH and all(type(part) in (str, int) for part in path)
