import pytest
import torch.distributed as dist

from megatron_plugin import notices


@pytest.fixture(autouse=True)
def fresh_warnings():
    notices._given.clear()


@pytest.fixture(scope="module")
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
