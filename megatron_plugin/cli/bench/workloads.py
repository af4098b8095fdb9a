"""The states that the benchmark saves."""

import math
from typing import NamedTuple

import numpy
import torch

_SHARD_BYTES = 16 << 20


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Workload = dict[str, Spec]


def dense(layers: int = 12, hidden: int = 1024) -> Workload:
    """A GPT in bf16 with fp32 master weights and Adam's moments: 484 shards, 2.35 GB."""
    shapes: dict[str, tuple[int, ...]] = {"embedding": (16 * hidden, hidden)}
    for layer in range(layers):
        for name, rows, columns in (("qkv", 3, 1), ("proj", 1, 1), ("fc1", 4, 1), ("fc2", 1, 4)):
            shapes[f"layer{layer}.{name}"] = (rows * hidden, columns * hidden)
            shapes[f"layer{layer}.{name}_bias"] = (rows * hidden,)
        shapes[f"layer{layer}.norm1"] = shapes[f"layer{layer}.norm2"] = (hidden,)
    workload = {key: Spec(shape, torch.bfloat16) for key, shape in shapes.items()}
    for part in ("main", "exp_avg", "exp_avg_sq"):
        workload |= {f"optimizer.{part}.{key}": Spec(shape) for key, shape in shapes.items()}
    return workload


def moe(layers: int = 40, experts: int = 128) -> Workload:
    """Many small expert weights: 10,240 shards, 0.34 GB."""
    return {
        f"layer{layer}.expert{expert}.fc{matrix}": Spec((64, 128))
        for layer in range(layers)
        for expert in range(experts)
        for matrix in (1, 2)
    }


def uniform(nbytes: int, shards: int | None) -> Workload:
    shards = shards or math.ceil(nbytes / _SHARD_BYTES)
    return {f"shard{index}": Spec((max(1, nbytes // shards // 4),)) for index in range(shards)}


def total_bytes(workload: Workload) -> int:
    return sum(spec.nbytes for spec in workload.values())


def build(workload: Workload, rank: int, ranks: int, device: torch.device) -> dict[str, torch.Tensor]:
    """This rank's share: whole tensors, the largest first to the rank that has least."""
    loads, mine = [0] * ranks, set()
    for key in sorted(workload, key=lambda key: -workload[key].nbytes):
        owner = loads.index(min(loads))
        loads[owner] += workload[key].nbytes
        if owner == rank:
            mine.add(key)
    generator = numpy.random.default_rng()  # It is several times as fast as torch's.

    def random(spec: Spec) -> torch.Tensor:
        values = torch.empty(spec.shape, dtype=torch.float32)
        generator.random(dtype=numpy.float32, out=values.numpy())
        return values.to(device, spec.dtype)

    return {key: random(spec) for key, spec in workload.items() if key in mine}
