"""The commands on NeMo 2's checkpoints, and on the flattened shards of its megatron-core."""

import contextlib

import pytest
import torch
from megatron.core.dist_checkpointing import ShardedTensor

from tests.nemo_plugin.runs import Runner, assert_same_weights, ranks_with_our_files
from tests.support.checkpoints import read_index
from tests.support.commands import (
    command,
    differences,
    expected_differences,
    files_in,
    report,
    safetensors_in,
    save,
    stock_tensors,
)
from tests.support.ranks import on_ranks
from tests.support.sharded import load, stock_save
from tests.support.tensors import assert_same_bits

pytestmark = pytest.mark.nemo2

JOB = {"ranks": 2, "tensor_model_parallel_size": 2, "wandb": False, "ckpt_async_save": False}


@pytest.fixture(scope="module")
def nemo():
    with contextlib.closing(Runner("tests.nemo_plugin.nemo2_jobs")) as runner:
        yield runner


@pytest.fixture(scope="module")
def run(nemo, tmp_path_factory):
    run = nemo(tmp_path_factory.mktemp("nemo"), **JOB).succeeded()
    assert ranks_with_our_files(run.last / "weights") == {0, 1}
    return run


def test_each_command_agrees_with_the_stock_loader(run, tmp_path):
    assert len(report("verify", "--finite", run.directory)["checkpoints"]) == len(run.names) == 3
    (earlier,) = run.checkpoints.glob("*step=1")
    old, new = stock_tensors(earlier / "weights"), stock_tensors(run.last / "weights")
    assert differences(report("diff", earlier, run.last, status=1)) == expected_differences(old, new)
    command("export", run.last, tmp_path / "copy")
    assert files_in(tmp_path / "copy") == files_in(run.last)
    command("export", run.last, tmp_path / "whole", "--format=safetensors")
    assert_same_bits(safetensors_in(tmp_path / "whole"), new)


def test_stock_fine_tunes_from_the_weights_as_from_the_whole(nemo, run, tmp_path):
    out = tmp_path / "exported"
    assert "optimizer" in report("export", run.last, out, "--weights-only")["left_out"]
    assert all(key.startswith("module.") for key in stock_tensors(out / "weights"))
    common = torch.load(out / "weights/common.pt", weights_only=False)
    assert common["global_step"] == 5 and not [key for key in common if "optimizer" in key]
    tuned, whole = (
        nemo(tmp_path / name, plugin=False, saves=False, steps=2, peft_on=str(path), **JOB).succeeded()
        for name, path in (("a", out), ("b", run.last))
    )
    assert_same_weights(tuned, whole)


WHOLE = {"by rows": torch.arange(48.0).view(6, 8), "by columns": -torch.arange(48.0).view(6, 8)}


def flattened(rank, state):
    """Each half of a tensor is cut into two flat ranges of unequal length, one for each rank."""
    return {
        f"{key} {start}": ShardedTensor.from_rank_offsets_flat(
            key,
            (half := state[key].chunk(2, axis)[n ^ rank]).flatten()[start:stop].clone(),
            half.shape,
            (axis, n ^ rank, 2),
            flattened_range=slice(start, stop),
        )
        for axis, key in enumerate(state)
        for n, (start, stop) in enumerate(((0, 7), (7, 24)))
    }


def save_export_and_load_flattened(rank, directory):
    stock_save(flattened(rank, WHOLE), directory / "flat")
    if not rank:
        command("export", directory / "flat", directory / "weights", "--weights-only")
    torch.distributed.barrier()
    blank = {key: torch.zeros_like(tensor) for key, tensor in WHOLE.items()}
    loaded = load(flattened(rank, blank), directory / "weights")
    assert all(torch.equal(loaded[key], shard.data) for key, shard in flattened(rank, WHOLE).items())


def test_flattened_shards_get_their_real_shape(tmp_path):
    on_ranks(save_export_and_load_flattened, 2, tmp_path)
    assert read_index(tmp_path / "flat").tensors["by columns"].shape == (1, 2, 24)
    command("diff", tmp_path / "flat", save(tmp_path / "plain", WHOLE))
    command("export", tmp_path / "weights", tmp_path / "whole", "--format=safetensors")
    assert_same_bits(safetensors_in(tmp_path / "whole"), WHOLE)
