"""Sharded state dicts, and stock Megatron as the oracle."""

import contextlib
import os
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedObject, ShardedTensor

from megatron_plugin import FastCkptConfig, FastSaveStrategy
from megatron_plugin.mcore import compat

from .tensors import blank_like

# Megatron's validation divides by the size of an empty tensor.
UNVALIDATED = {"validate_access_integrity": False}


def small_blocks(**settings):
    return FastSaveStrategy(FastCkptConfig(block_size="64KiB", **settings))


def whole(state):
    """Each tensor in one piece, held by every rank."""
    rank = dist.get_rank()
    return {
        key: ShardedTensor.from_rank_offsets(key, tensor, replica_id=rank) for key, tensor in state.items()
    }


def split(state, axis=0):
    """Each tensor split among the ranks."""
    rank, size = dist.get_rank(), dist.get_world_size()
    return {
        key: ShardedTensor.from_rank_offsets(key, tensor.chunk(size, axis)[rank], (axis, rank, size))
        for key, tensor in state.items()
    }


def per_rank(key, value):
    return ShardedObject(key, value, (dist.get_world_size(),), (dist.get_rank(),))


def model(seed, rows=240):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"big": (rows, 120), "small": (24, 24), "bias": (24, 8)}
    return {key: torch.randn(shape, generator=generator) for key, shape in shapes.items()}


@contextlib.contextmanager
def without_gpu():
    """Stock asks for a CUDA device even when every tensor is on the CPU."""
    with mock.patch.multiple(torch.cuda, synchronize=lambda *_: None, current_device=lambda: "cpu"):
        yield


def stock_save(sharded, directory, **options):
    os.makedirs(directory, exist_ok=True)
    strategy = compat.StockSaveStrategy("torch_dist", 1, thread_count=2)
    with without_gpu():
        dist_checkpointing.save(sharded, str(directory), strategy, **options)


def load(sharded, directory, strategy=None, **options):
    """With the stock loader, unless a strategy is given."""
    with without_gpu():
        return dist_checkpointing.load(
            sharded, str(directory), strategy or compat.StockLoadStrategy(), **options
        )


def load_like(state, directory, strategy=None):
    loaded = load(whole(blank_like(state)), directory, strategy, **UNVALIDATED)
    return {key: loaded[key] for key in state}
