"""The objects of a run that 22fcc50 saved to a bucket, uploaded again. See tests/released."""

import pytest
import torch.distributed.checkpoint as dcp

from megatron_plugin import FastReader
from tests.released.jobs import R22FCC50, SMALL, unpack
from tests.support.commands import report, stock_tensors
from tests.support.tensors import assert_same_bits, blank_like

pytestmark = [pytest.mark.cloud, pytest.mark.filterwarnings("ignore:torch.distributed is")]


@pytest.fixture
def objects(tmp_path):
    return unpack(R22FCC50, "bucket", tmp_path / "objects")


def test_its_run_in_a_bucket_verifies_reports_and_loads(bucket, objects):
    url = bucket.upload(objects, "run")
    assert [found["status"] for found in report("verify", url)["checkpoints"]] == ["whole"] * 2
    assert [(run["saves"], run["backend"]) for run in report("report", url)["runs"]] == [(2, "object")]
    expected = stock_tensors(objects / "iter_0000004")
    dcp.load(state := blank_like(expected), storage_reader=FastReader(f"{url}/iter_0000004"), no_dist=True)
    assert_same_bits(state, expected)


@pytest.mark.training
def test_its_run_in_a_bucket_goes_on_and_is_pruned(pretrain, bucket, objects, tmp_path):
    url = bucket.upload(objects, "run")
    expected = pretrain.resume_with_stock(objects, tmp_path / "stock", 4, SMALL).losses
    arguments = f"{SMALL} --fast-ckpt --fast-ckpt-keep 3 --save {url} --load {url}"
    run = pretrain(tmp_path / "job", arguments, variables=bucket.variables).succeeded()
    assert run.losses == expected and list(expected) == [5, 6, 7]
    assert {int(key.split("/")[1][5:]) for key in bucket.listing("run/iter_")} == {4, 6, 7}
    assert sum(found["saves"] for found in report("report", url)["runs"]) == 4
