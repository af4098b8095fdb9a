"""Puts another safetensors writer behind DCP's `HuggingFaceStorageWriter`, which still names the files."""

import json
import queue
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint.planner import WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from ..patching.fit import Need, check, leave_to_framework, names_in
from ..patching.rebind import Overlay, rebound
from ..util.torch_private import storage_info

_CONSTANTS = ("CUSTOM_METADATA_KEY", "DCP_VERSION_KEY", "HF_DCP_VERSION", "FORMAT_KEY", "FORMAT_VALUE")


def write_files_with(
    save: Callable[[Any, Any, Any], bool], write_data: Any, writer: Any, plan: Any, planner: Any
) -> Any:
    """Call the writer's own `write_data`. It writes only the files for which `save` returns False."""
    try:
        own = Need(None, "write_data", mentions=("queue", "put", "_write_data"), found=write_data)
        check("this torch", [own, *names_in("torch.distributed.checkpoint.filesystem", *_CONSTANTS)])
    except Exception as error:
        leave_to_framework(error, "Its Hugging Face storage writer writes its files by itself")
        return write_data(writer, plan, planner)
    results: list[WriteResult] = []

    class FilesToWrite(queue.Queue[Any]):
        def put(self, item: Any, block: bool = True, timeout: float | None = None) -> None:
            path, name, items = item
            if written := _write(save, path, name, items, planner):
                results.extend(written)
            else:
                super().put(item)

    theirs = rebound(write_data, queue=Overlay(queue, Queue=FilesToWrite))(writer, plan, planner)
    (all_results := torch.futures.Future[list[WriteResult]]()).set_result(theirs.wait() + results)
    return all_results


def _write(
    save: Callable[[Any, Any, Any], bool], path: Any, name: str, items: list[Any], planner: Any
) -> list[WriteResult]:
    from torch.distributed.checkpoint import filesystem as stock

    if any(item.type == WriteItemType.BYTE_IO for item in items):
        return []
    state = {item.index.fqn: planner.resolve_data(item).detach() for item in items}
    offsets = {item.index.fqn: {"saved_offsets": item.tensor_data.chunk.offsets} for item in items}
    metadata = {
        stock.CUSTOM_METADATA_KEY: json.dumps(offsets),
        stock.DCP_VERSION_KEY: str(stock.HF_DCP_VERSION),
        stock.FORMAT_KEY: stock.FORMAT_VALUE,
    }
    if len(state) < len(items) or not save(state, path, metadata):
        return []
    sizes = [state[item.index.fqn].nbytes for item in items]
    return [
        WriteResult(it.index, size, storage_info(name, 0, size))
        for it, size in zip(items, sizes, strict=True)
    ]
