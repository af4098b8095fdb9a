"""The commands on what Megatron's own `pretrain()` saves with TP=2 and the distributed optimizer."""

import io
import math
import pickle
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from torch.distributed.checkpoint.metadata import MetadataIndex

from megatron_plugin.format.padding import padding_of
from tests.support.checkpoints import read_index
from tests.support.commands import (
    command,
    differences,
    expected_differences,
    files_in,
    report,
    safetensors_in,
    stock_keys,
    stock_tensors,
)
from tests.support.pretrain import ranks_that_wrote_with_our_writer
from tests.support.tensors import assert_same_bits

pytestmark = pytest.mark.training

JOB = "--bf16 --use-distributed-optimizer --train-iters 3 --save-interval 2 --make-vocab-size-divisible-by 64"
TP2 = f"{JOB} --tensor-model-parallel-size 2 --vocab-size 255"
STOCK = {"plugin": False, "hide_plugin": True}
TRAINING_STATE = ("optimizer", "rng_state", "rerun_state")


@pytest.fixture(scope="module")
def runs(pretrain, tmp_path_factory):
    ours = pretrain(tmp_path_factory.mktemp("ours"), f"{TP2} --fast-ckpt").succeeded()
    assert ranks_that_wrote_with_our_writer(ours.checkpoint(3)) == {0, 1}
    return {"ours": ours, "stock": pretrain(tmp_path_factory.mktemp("stock"), TP2, **STOCK).succeeded()}


@pytest.fixture(params=["ours", "stock"])
def run(request, runs):
    return runs[request.param]


def weights_of(checkpoint):
    return {key: tensor for key, tensor in stock_tensors(checkpoint).items() if "optimizer" not in key}


def test_stock_fine_tunes_from_the_weights_as_from_the_whole(runs, pretrain, tmp_path):
    run, out = runs["ours"], tmp_path / "weights"
    command("export", run.checkpoints, out, "--weights-only")
    command("verify", "--finite", out)
    kept, everything = stock_keys(out / "iter_0000003"), stock_keys(run.checkpoint(3))
    assert (
        kept == {key for key in everything if not any(word in key for word in TRAINING_STATE)} != everything
    )
    before, after = (
        dist_checkpointing.load_common_state_dict(str(path / "iter_0000003"))
        for path in (run.checkpoints, out)
    )
    assert {"optimizer", "opt_param_scheduler"} & before.keys()
    assert not [key for key in after if key.startswith((*TRAINING_STATE, "opt_param"))]
    assert vars(after["args"]).keys() == vars(before["args"]).keys() and after["iteration"] == 3

    whole = pretrain(tmp_path / "a", f"{TP2} --load {run.checkpoints} --finetune --save ''", **STOCK)
    tuned = pretrain(tmp_path / "b", f"{TP2} --pretrained-checkpoint {out} --save ''", **STOCK)
    assert tuned.succeeded().losses == whole.succeeded().losses
    assert len(tuned.losses) == 3 and tuned.losses != run.losses


def test_a_copy_and_safetensors_hold_what_stock_loads(run, tmp_path):
    command("export", run.checkpoint(2), tmp_path / "copy")
    command("verify", tmp_path / "copy")
    assert files_in(tmp_path / "copy/iter_0000002") == files_in(run.checkpoint(2))
    command("export", run.checkpoint(2), tmp_path / "whole", "--format=safetensors", "--weights-only")
    assert_same_bits(safetensors_in(tmp_path / "whole"), weights_of(run.checkpoint(2)))


def test_diff_finds_what_a_step_changed(run):
    command("diff", run.checkpoint(3), run.checkpoints)
    found = differences(report("diff", run.checkpoint(2), run.checkpoint(3), "--weights-only", status=1))
    assert found and found == expected_differences(
        weights_of(run.checkpoint(2)), weights_of(run.checkpoint(3))
    )


def test_the_same_weights_under_another_parallelism_are_the_same(runs, pretrain, tmp_path):
    run = runs["stock"]
    command("export", run.checkpoints, tmp_path / "weights", "--weights-only")
    frozen = "--lr 0 --train-iters 1 --vocab-size 255 --fast-ckpt"
    other = pretrain(tmp_path / "dp2", f"{JOB} {frozen} --pretrained-checkpoint {tmp_path / 'weights'}")
    key = "decoder.layers.mlp.linear_fc2.weight"
    shards = [
        len(read_index(path).tensors[key].chunks)
        for path in (run.checkpoint(3), other.succeeded().checkpoint(1))
    ]
    assert shards == [4, 2]
    command("diff", run.checkpoints, other.checkpoints, "--weights-only")
    command("diff", run.checkpoints, runs["ours"].checkpoints)


def poison(checkpoint, key, chunk):
    """Turns the shard into NaNs, with the right CRC."""
    metadata = dcp.FileSystemReader(checkpoint).read_metadata()
    place = metadata.storage_data[MetadataIndex(key, chunk.offsets)]
    with (checkpoint / place.relative_path).open("ab") as file:
        torch.save(torch.full(chunk.sizes, math.nan), content := io.BytesIO())
        place.offset, place.length = file.tell(), file.write(content.getvalue())
    (checkpoint / ".metadata").write_bytes(pickle.dumps(metadata))


def test_finite_sees_a_nan_in_the_optimizer_but_not_in_its_padding(run, tmp_path):
    command("verify", "--finite", run.checkpoints)
    copy = shutil.copytree(run.checkpoint(3), tmp_path / "copy")
    tensors = read_index(copy).tensors
    key = min(key for key in tensors if key.endswith(".exp_avg"))
    padding = padding_of(key, tensors[key])
    real, padded = (
        [c for c in tensors[key].chunks.values() if (c.extent in padding) == p] for p in (False, True)
    )
    # What is left must be exactly one TP rank's parameters.
    weights = weights_of(copy)
    repeated = [k for k in weights if re.search("norm|position|(proj|fc2).bias", k)]
    expected = sum(tensor.numel() // (1 if k in repeated else 2) for k, tensor in weights.items())
    assert padded and sum(chunk.sizes[0] for chunk in real) == expected

    poison(copy, key, padded[0])
    command("verify", "--finite", copy)
    command("diff", copy, run.checkpoint(3))
    poison(copy, key, real[1])
    (found,) = report("verify", "--finite", copy, status=1)["checkpoints"]
    assert found["non_finite"] == [{"key": key, "nan": real[1].sizes[0], "inf": 0}]
