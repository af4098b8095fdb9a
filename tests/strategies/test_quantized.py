"""torchao's tensors, which plain DCP saves as they are: codes and scales."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchao.optim import AdamW8bit
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from megatron_plugin import FastReader, FastWriter, install
from tests.support.faults import assert_our_writer_ran
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.torchao


def optimizer_state(seed):
    torch.manual_seed(seed)
    weight = torch.nn.Parameter(torch.randn(128, 64))
    optimizer = AdamW8bit([weight])
    weight.grad = torch.randn(128, 64)
    with torch.compiler.set_stance("force_eager"):
        optimizer.step()
    return {name: optimizer.state[weight][name] for name in ("exp_avg", "exp_avg_sq")}


def int8_weights(seed):
    torch.manual_seed(seed)
    quantize_(layer := torch.nn.Linear(64, 128, bias=False), Int8WeightOnlyConfig())
    return layer.state_dict()


def parts(state):
    found = {(key, name): getattr(t, name) for key, t in state.items() for name in t.__tensor_flatten__()[0]}
    assert any(not part.is_floating_point() for part in found.values())
    return found


def round_trip(rank, make, way, directory):
    state = make(1)
    dcp.save(state, checkpoint_id=directory / "stock")
    dcp.load(expected := make(2), checkpoint_id=directory / "stock")
    torch.testing.assert_close(parts(expected), parts(state), rtol=0, atol=0)
    stock_load = dcp.load
    if way == "FastWriter":
        dcp.save(state, storage_writer=FastWriter(directory / "ours"))
    else:
        install()
        for _ in range(2):
            done = getattr(dcp, way)(state, checkpoint_id=directory / "ours")
            way == "save" or done.result()
    assert_our_writer_ran(directory / "ours")
    for reader in (dcp.FileSystemReader, FastReader):
        stock_load(loaded := make(3), storage_reader=reader(directory / "ours"))
        torch.testing.assert_close(parts(loaded), parts(expected), rtol=0, atol=0)


@pytest.mark.parametrize("way", ["FastWriter", "save", "async_save"])
@pytest.mark.parametrize("make", [optimizer_state, int8_weights])
def test_the_same_codes_and_scales_come_back_as_from_stock(tmp_path, make, way):
    on_ranks(round_trip, 1, make, way, tmp_path)
