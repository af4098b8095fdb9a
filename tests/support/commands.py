"""Runs `fast-ckpt` in this process, on checkpoints with any sharding."""

import contextlib
import io
import itertools
import json
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from megatron_plugin import FastWriter
from megatron_plugin.cli import main

WRITERS = {"ours": FastWriter, "stock": lambda path: dcp.FileSystemWriter(path, thread_count=2)}


def command(*arguments, status=0):
    """What it printed, on both streams."""
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
        found = main(list(map(str, arguments)))
    assert found == status, output.getvalue()
    return output.getvalue()


def report(*arguments, status=0):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    with contextlib.redirect_stdout(output := io.StringIO()):
        assert main([*map(str, arguments), "--json"]) == status, output.getvalue()
    return json.loads(output.getvalue(), parse_constant=refuse)


class _Sharding(dcp.DefaultSavePlanner):
    """Cuts tensors as several ranks would. `cuts` has the inner edges on each axis, by key."""

    def __init__(self, cuts):
        super().__init__()
        self.cuts, self.pieces = cuts, {}

    def create_local_plan(self):
        plan = super().create_local_plan()
        whole, plan.items[:] = list(plan.items), []
        for item in whole:
            plan.items.extend(self._cut(item.index.fqn) if item.index.fqn in self.cuts else [item])
        return plan

    def _cut(self, key):
        tensor = self.state_dict[key]
        edges = [[0, *inner, size] for inner, size in zip(self.cuts[key], tensor.shape, strict=True)]
        for box in itertools.product(*map(itertools.pairwise, edges)):
            offsets = torch.Size(start for start, _ in box)
            self.pieces[key, offsets] = piece = tensor[tuple(slice(*side) for side in box)].contiguous()
            chunk = ChunkStorageMetadata(offsets, piece.shape)
            data = TensorWriteData(chunk, TensorProperties(tensor.dtype), tensor.shape)
            yield WriteItem(MetadataIndex(key, offsets), WriteItemType.SHARD, tensor_data=data)

    def resolve_data(self, item):
        piece = self.pieces.get((item.index.fqn, item.index.offset))
        return super().resolve_data(item) if piece is None else piece


def save(directory, state, writer="stock", cuts=None):
    dcp.save(state, storage_writer=WRITERS[writer](directory), planner=_Sharding(cuts or {}), no_dist=True)
    return directory


def stock_tensors(directory):
    """Every tensor, whole, as torch's own loader reads it."""
    entries = dcp.FileSystemReader(directory).read_metadata().state_dict_metadata
    state = {
        key: torch.zeros(entry.size, dtype=entry.properties.dtype)
        for key, entry in entries.items()
        if hasattr(entry, "chunks")
    }
    dcp.load(state, storage_reader=dcp.FileSystemReader(directory), no_dist=True)
    return state


def stock_keys(directory):
    return set(dcp.FileSystemReader(directory).read_metadata().state_dict_metadata)


def safetensors_in(directory):
    """As the safetensors library reads them, by the index."""
    index, state = json.loads(Path(directory, "model.safetensors.index.json").read_text()), {}
    assert set(index["weight_map"].values()) == {path.name for path in Path(directory).glob("*.safetensors")}
    for key, name in index["weight_map"].items():
        with safe_open(Path(directory, name), "pt") as file:
            state[key] = file.get_tensor(key)
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in state.values())
    return state


def files_in(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def expected_differences(a, b):
    """The largest absolute and relative difference of each tensor that differs, by plain torch."""
    pairs = {key: (a[key].double(), b[key].double()) for key in a}
    return {
        key: (
            (x - y).abs().max().item(),
            ((x - y).abs() / x.abs().maximum(y.abs())).nan_to_num().max().item(),
        )
        for key, (x, y) in pairs.items()
        if not torch.equal(x, y)
    }


def differences(document):
    return {found["key"]: (found["max_abs"], found["max_rel"]) for found in document["values"]}
