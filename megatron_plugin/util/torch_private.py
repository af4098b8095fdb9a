"""Every private name of torch that we use. One that is gone fails the import, or the check of `NAMES`."""

from types import FrameType
from typing import Any, NamedTuple

import torch
from torch._utils import _rebuild_tensor_v2 as rebuild_tensor_v2
from torch._utils import _rebuild_tensor_v3 as rebuild_tensor_v3

__all__ = ["rebuild_tensor_v2", "rebuild_tensor_v3"]

# Those that the functions below look up only when they are called.
NAMES = (
    ("torch", "_foreach_copy_"),
    ("torch", "UntypedStorage._cdata"),
    ("torch.storage", "TypedStorage._size"),
    ("torch.storage", "TypedStorage._pickle_storage_type"),
    ("torch.distributed.distributed_c10d", "_get_default_store"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.distributed.checkpoint.planner_helpers", "_create_chunk_list"),
)


def rendezvous_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor], **options: bool) -> None:
    """One call for many copies, which releases the GIL once."""
    with torch.inference_mode():  # or a thread could not write to a tensor that was made in that mode
        torch._foreach_copy_(targets, sources, **options)


def stages_in_background(stager: Any) -> bool | None:
    """None for a stager that is not exactly torch's own."""
    if stager is None:
        return False
    if type(stager).__module__ != "torch.distributed.checkpoint.staging":
        return None
    if type(stager).__name__ != "DefaultStager":
        return False
    return getattr(getattr(stager, "_config", None), "use_async_staging", None)


def create_optimizer_state(optimizer: torch.optim.Optimizer) -> None:
    """Give a new optimizer its moments, by a step that changes no weight."""
    from torch.distributed.checkpoint.state_dict import _init_optim_state

    if not optimizer.state:
        optimizer.zero_grad()  # Torch does nothing if there are gradients.
        _init_optim_state(optimizer)


def storage_info(name: str, offset: int, length: int) -> Any:
    """Where an item lies, as the stock reader expects it."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(name, offset, length)


class LoadCall(NamedTuple):
    """What `dcp.load` was given, and does not tell its reader."""

    group: Any
    state: dict[str, Any]
    planner: Any


def load_call(frame: FrameType) -> LoadCall | None:
    """None unless the frame is the first step of a `dcp.load` that all ranks of its group make."""
    is_torchs = frame.f_globals.get("__name__") == "torch.distributed.checkpoint.state_dict_loader"
    names = frame.f_locals if is_torchs and frame.f_code.co_name == "local_step" else {}
    if not (names.keys() >= {"distW", "state_dict", "planner"} and names["distW"].use_dist):
        return None
    return LoadCall(names["distW"].group, names["state_dict"], names["planner"])


def local_boxes(value: Any) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The corners and sizes of this rank's shards. It raises for a value that is no tensor."""
    from torch.distributed.checkpoint.planner_helpers import _create_chunk_list

    return [(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in _create_chunk_list(value)]


def keys_before_2_4(state: dict[str, Any]) -> list[str]:
    """Torch's planner also tries the keys that its older releases would have given this state."""
    from torch.distributed.checkpoint._traverse import traverse_state_dict_v_2_3

    keys: list[str] = []
    traverse_state_dict_v_2_3(state, lambda path, _: keys.append(".".join(map(str, path))))
    return keys


def url_writer(url: str, **options: Any) -> Any:
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter

    return FsspecWriter(url, **options)


def untyped(storage: torch.storage.TypedStorage) -> tuple[torch.UntypedStorage, int, type]:
    """Its bytes, its number of elements, and the class that `torch.save` pickles it under."""
    return storage._untyped_storage, storage._size(), getattr(torch, storage._pickle_storage_type())


def identity(storage: torch.UntypedStorage) -> int:
    """The same for all tensors that share the storage."""
    return storage._cdata
