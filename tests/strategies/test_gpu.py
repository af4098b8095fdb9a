"""CUDA tensors, pinned blocks and NCCL."""

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing

from megatron_plugin import FastLoadStrategy, async_save_and_time, save_and_time
from megatron_plugin.engine.resources import IoResources
from megatron_plugin.engine.torch_file import save_file
from tests.support import faults
from tests.support.sharded import UNVALIDATED, small_blocks, whole
from tests.support.tensors import assert_same_bits, awkward_tensors, blank_like

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", autouse=True)
def nccl():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def on_gpu(state):
    return {key: tensor.detach().cuda() for key, tensor in state.items()}


@pytest.mark.parametrize("backend", ["direct", "buffered"])
def test_cuda_and_cpu_tensors_round_trip(tmp_path, backend):
    state = on_gpu(awkward_tensors()) | {"on the CPU": torch.ones(3)}
    save_and_time(whole(state), tmp_path, step=1, strategy=small_blocks(backend=backend), **UNVALIDATED)
    faults.assert_our_writer_ran(tmp_path)
    for strategy in (None, FastLoadStrategy()):
        assert_same_bits(
            dist_checkpointing.load(whole(on_gpu(blank_like(state))), str(tmp_path), strategy, **UNVALIDATED),
            state,
        )


def test_an_async_save_sees_other_streams_work_and_no_later_change(tmp_path):
    weight, strategy, side = torch.zeros(1 << 24, device="cuda"), small_blocks(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(1 << 30)
        weight.fill_(1)
    pending = async_save_and_time(whole({"w": weight}), tmp_path, step=1, strategy=strategy)
    with torch.cuda.stream(side):
        weight.fill_(2)
    pending.wait()
    assert strategy._checkpointer.resources.pool.first(1)[0].view(torch.uint8, (1,), 0).is_pinned()
    assert dist_checkpointing.load(whole({"w": torch.zeros(1 << 24)}), str(tmp_path))["w"].eq(1).all()


def test_a_single_file_keeps_its_devices(tmp_path):
    state = on_gpu(awkward_tensors())
    save_file(state, str(tmp_path / "a.ckpt"), IoResources(small_blocks().config))
    loaded = torch.load(tmp_path / "a.ckpt", weights_only=True)
    assert all(tensor.is_cuda for tensor in loaded.values())
    assert_same_bits(loaded, state)
