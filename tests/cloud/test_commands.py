"""The commands on a real S3 server. boto3 puts the sources there and takes the results out."""

import itertools
import math

import pytest
import torch

from megatron_plugin.format.trackers import TEXT_TRACKER
from megatron_plugin.stores.objects.transfers import Download
from tests.support.commands import command, differences, files_in, report, safetensors_in, save, stock_tensors
from tests.support.faults import flip_bit
from tests.support.tensors import assert_same_bits

pytestmark = [pytest.mark.cloud, pytest.mark.filterwarnings("ignore:torch.distributed is")]

STEP = "iter_0000007"
WEIGHTS = {"big": torch.arange(1500 * 2048.0).view(1500, 2048), "bias": torch.ones(7).bfloat16()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    save(run / STEP, WEIGHTS | {"optimizer": {"m": torch.full((9,), math.nan)}}, cuts={"big": [[], [1900]]})
    (run / TEXT_TRACKER).write_text("7")
    return run


def test_verify_inspect_and_diff_take_urls(bucket, run, tmp_path):
    url = bucket.upload(run, "team/run")
    for path in (bucket.url, f"{url}/", f"{url}/{STEP}"):
        (found,) = report("verify", "--finite", path, status=1)["checkpoints"]
        assert (found["path"], found["status"]) == (f"{url}/{STEP}", "whole")
        assert found["non_finite"] == [{"key": "optimizer.m", "nan": 9, "inf": 0}]
    assert [len(found["tensors"]) for found in report("inspect", url, run)["checkpoints"]] == [3, 3]
    command("diff", url, run)
    other = save(tmp_path, WEIGHTS | {"bias": WEIGHTS["bias"] * 2})
    assert differences(report("diff", other, url, "--weights-only", status=1)) == {"bias": (1, 0.5)}
    assert "ENOENT" in command("verify", f"{bucket.url}/nothing", status=2)


def test_a_copy_goes_up_across_and_down_unchanged(bucket, run, tmp_path):
    places = [run, f"{bucket.url}/a", f"{bucket.url}/ab", tmp_path / "back"]
    for source, destination in itertools.pairwise(places):
        command("export", source, destination)
    assert files_in(bucket.download("a", tmp_path / "a")) == files_in(tmp_path / "back") == files_in(run)
    assert "--overwrite" in command("export", run, places[1], status=2)
    assert "lies inside" in command("export", places[1], bucket.url, "--overwrite", status=2)

    command("export", places[2], places[1], "--weights-only", "--overwrite")
    assert_same_bits(stock_tensors(bucket.download("a", tmp_path / "weights") / STEP), WEIGHTS)
    assert not [key for key in bucket.listing("a/") if key.endswith(("_0.distcp", "_1.distcp"))]


def test_safetensors_go_both_ways(bucket, run, tmp_path):
    options = ("--weights-only", "--format=safetensors", "--overwrite")
    for _ in range(2):
        command("export", run, f"{bucket.url}/up", *options)
    command("export", bucket.upload(run, "run"), tmp_path / "down", *options)
    for directory in (bucket.download("up", tmp_path / "up"), tmp_path / "down"):
        assert_same_bits(safetensors_in(directory), WEIGHTS)


def test_a_whole_bucket_can_be_the_checkpoint(bucket, tmp_path):
    command("export", save(tmp_path / "a", {"w": torch.ones(3)}), bucket.url)
    command("verify", bucket.url)
    command("diff", bucket.url, tmp_path / "a")


@pytest.mark.parametrize("how", ["--json", "--weights-only", "--format=safetensors"])
def test_a_damaged_source_leaves_no_object_and_no_upload(bucket, tmp_path, how):
    save(tmp_path, WEIGHTS)
    largest = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    flip_bit(largest, largest.stat().st_size - 10_000)
    assert "its CRC-32" in command("export", tmp_path, f"{bucket.url}/out", how, status=2)
    assert bucket.listing() == bucket.uploads() == []


def test_small_tensors_share_a_request(bucket, tmp_path, monkeypatch):
    url = bucket.upload(save(tmp_path / "a", {f"t{n}": torch.ones(99) for n in range(200)}), "a")
    reads, read_block, read = [], Download.read_block, Download.read
    monkeypatch.setattr(Download, "read_block", lambda *args: (reads.append(1), read_block(*args))[1])
    monkeypatch.setattr(Download, "read", lambda *args: (reads.append(1), read(*args))[1])
    command("verify", "--finite", url)
    command("diff", url, tmp_path / "a")
    command("export", url, tmp_path / "b", "--format=safetensors")
    assert len(reads) == 6  # one for each command and file
