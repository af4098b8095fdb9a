"""The benchmark runs, checks its own output and cleans up. Its speed is not judged here."""

import json
import os

import pytest
import torch
from zlib_ng.zlib_ng import crc32

from megatron_plugin.cli import main
from megatron_plugin.cli.bench import apis, floors, limits, peers, pytorch_peer, runner, summary, workloads
from megatron_plugin.engine.blocks import Copier
from megatron_plugin.errors import FastCkptError

TINY = ["--states", "none", "--size", "1 MB", "--shards", "6", "--repeats", "1"]


def test_the_standard_states_have_their_documented_sizes():
    sizes = [(len(w), round(workloads.total_bytes(w) / 1e9, 2)) for w in (workloads.dense(), workloads.moe())]
    assert sizes == [(484, 2.35), (10_240, 0.34)]


def test_two_ranks_give_every_ratio_as_json(tmp_path, capfd):
    assert main(["bench", str(tmp_path), *TINY, "--ranks", "2", "--json"]) == 0
    state = json.loads(capfd.readouterr().out)["states"]["custom"]
    rows = {(row["group"], row["name"]): row for row in state["rows"]}
    assert all(row["first"]["seconds"] > 0 and row["later"]["seconds"] > 0 for row in rows.values())
    assert rows["save", "ours"]["checked"] and rows["async", "ours"]["checked"]
    ours, stock = (rows["save", name]["later"]["seconds"] for name in ("ours", "stock"))
    assert state["ratios"]["save_vs_stock"] == stock / ours
    assert {"stall_over_one_copy", "cold_load_vs_stock", "save_over_device_limit"} < set(state["ratios"])
    assert {"save_over_limit", "cold_load_over_limit", "first_stall_over_later"} < set(state["ratios"])
    assert {"first_save_vs_best_stock", "strategy_load_over_flag"} < set(state["ratios"])
    assert rows["cold load", "CPU floor, 4 x 1 MiB"]["checked"]
    assert rows["local", "ours, replicated async save"]["checked"]
    assert {"file_over_limit", "file_vs_torch_save", "safetensors_over_limit"} < set(state["ratios"])
    assert {"file_load_over_limit", "file_load_vs_torch_load"} < set(state["ratios"])
    assert {"local_stall_over_async", "local_copy_over_bare_tcp"} < set(state["ratios"])
    assert os.listdir(tmp_path) == []


def test_without_megatron_it_compares_plain_dcp(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(apis, "is_installed", lambda module: False)
    assert main(["bench", str(tmp_path), *TINY, "--parts", "save,local,load"]) == 0
    output = capsys.readouterr().out
    assert "dcp.save with FastWriter" in output and "times as fast as stock" in output
    assert "over a bare TCP copy" in output


def test_only_the_chosen_contenders_run_and_an_absent_one_is_named(tmp_path, capsys, monkeypatch):
    for module in (peers, pytorch_peer):
        monkeypatch.setattr(module, "is_installed", lambda module: False)
    chosen = ["--parts", "save,cold-load", "--contenders", "ours,stock,fastpersist,torch-checkpointing"]
    assert main(["bench", str(tmp_path), *TINY, *chosen, "--repeats=2", "--peer-repeats=1", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    state = report["states"]["custom"]
    assert {(row["group"], row["name"]): len(row["later_samples_s"]) for row in state["rows"]} == {
        ("save", "ours"): 2,
        ("save", "stock"): 1,
        ("cold load", "ours"): 2,
        ("cold load", "ours, strategy alone"): 2,
        ("cold load", "stock"): 1,
    }
    assert [peer["name"] for peer in state["absent"]] == ["DeepSpeed FastPersist", "torch-checkpointing"]
    summary.show(report)
    assert "DeepSpeed FastPersist is absent: deepspeed is not installed" in capsys.readouterr().out


@pytest.mark.parametrize(("device_s", "over_limit"), [(1.0, 3.0), (4.0, 1.5)])
def test_the_limit_is_the_slower_of_the_device_and_the_best_cpu_floor(device_s, over_limit):
    times = {"ours": 6.0, "device limit": device_s, "CPU floor, a": 2.0, "CPU floor, b": 5.0}
    ratios = summary.ratios(
        [
            {"group": group, "name": name, "first": {"seconds": 9.0}, "later": {"seconds": seconds}}
            for group in ("save", "cold load")
            for name, seconds in times.items()
        ],
        staging_limit=1,
    )
    assert ratios["save_over_limit"] == ratios["cold_load_over_limit"] == over_limit


@pytest.mark.parametrize("direct", [True, False])
def test_the_cpu_floor_writes_syncs_and_checks_every_byte(tmp_path, monkeypatch, direct):
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(limits, "is_direct", lambda directory: direct)
    synced, fsync, size = set(), os.fsync, 8192
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.add(os.fstat(fd).st_ino), fsync(fd)))
    state = {"a": torch.arange(5000.0), "b": torch.arange(3.0).bfloat16(), "c": torch.arange(1500.0)}
    stream = b"".join(bytes(tensor.view(torch.uint8).tolist()) for tensor in state.values())
    (saver := floors.BareLoop(state, 2, size)).save(str(tmp_path))()
    files = sorted(tmp_path.iterdir())
    assert synced == {path.stat().st_ino for path in (tmp_path, *files)}
    contents = [path.read_bytes() for path in files]
    blocks = [contents[n % len(files)][n // len(files) * size :][:size] for n in range(4)]
    assert b"".join(blocks)[: len(stream)] == stream
    assert [saver.crcs[n * size] for n in range(4)] == list(map(crc32, blocks))

    monkeypatch.setattr(limits, "is_direct", lambda directory: False)
    (tmp_path / "stream").write_bytes(stream[:-1] + b"?")
    crcs = [crc32(stream[start : start + size]) for start in range(0, len(stream), size)]
    with pytest.raises(FastCkptError, match="does not hold the bytes"):
        saver.load(str(tmp_path / "stream"), crcs)()


@pytest.mark.parametrize(
    "options", ["--parts save", "--parts local", "--parts save --contenders ours --read-back ours"]
)
def test_wrong_output_fails_the_run(tmp_path, capsys, monkeypatch, options):
    pairs = Copier.pairs

    def wrong(*arguments):
        targets, sources = pairs(*arguments)
        return targets, [-source if source.is_floating_point() else source for source in sources]

    monkeypatch.setattr(Copier, "pairs", wrong)
    assert main(["bench", str(tmp_path), *TINY, *options.split()]) == 2
    assert "gave wrong values" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--size", "900TB", "--shards", "9"], "free; this needs"),
        (["--shards", "3"], "needs --size"),
        (["--device", "cuda", "--ranks", "99"], "one GPU per rank"),
    ],
)
def test_an_impossible_request_is_refused_up_front(tmp_path, capsys, options, cause):
    assert main(["bench", str(tmp_path), *options]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.cloud
def test_in_a_bucket_it_is_held_against_a_bare_transfer_and_leaves_only_what_was_there(
    bucket, capsys, request
):
    bucket.put("run/theirs", b"kept")
    theirs = {"Bucket": bucket.name, "Key": "run/their-upload"}
    upload = bucket.client.create_multipart_upload(**theirs)["UploadId"]
    # MinIO would list it for the other tests' buckets too.
    request.addfinalizer(lambda: bucket.client.abort_multipart_upload(**theirs, UploadId=upload))
    state = ["--states", "none", "--size", "9MiB", "--shards", "3", "--repeats", "1"]
    assert main(["bench", f"{bucket.url}/run", *state, "--json"]) == 0
    state = json.loads(capsys.readouterr().out)["states"]["custom"]
    assert [row for row in state["rows"] if "failed" in row] == []
    for group, ratio in (("save", "save_over_limit"), ("cold load", "cold_load_over_limit")):
        rows = {row["name"]: row for row in state["rows"] if row["group"] == group}
        bare = min(row["later"]["seconds"] for name, row in rows.items() if name.startswith("bare transfer"))
        assert rows["ours"]["checked"] and state["ratios"][ratio] == rows["ours"]["later"]["seconds"] / bare
    assert {"stock", "s3torchconnector"} < {row["name"] for row in state["rows"] + state["absent"]}
    assert {"stall_over_one_copy", "cold_load_over_cpu_floor"} < state["ratios"].keys()
    assert (bucket.listing(), bucket.uploads()) == (["run/theirs"], ["run/their-upload"])


@pytest.mark.cloud
def test_a_run_that_fails_in_a_bucket_leaves_no_object_and_no_upload(bucket, capsys, monkeypatch):
    def fail(contender, directory):
        key = directory.removeprefix(f"{bucket.url}/")
        bucket.put(f"{key}/object", b"")
        bucket.client.create_multipart_upload(Bucket=bucket.name, Key=f"{key}/upload")
        raise FastCkptError("it broke")

    monkeypatch.setattr(runner, "_time", fail)
    assert main(["bench", bucket.url, *TINY, "--parts", "save", "--contenders", "ours"]) == 2
    assert "it broke" in capsys.readouterr().err
    assert (bucket.listing(), bucket.uploads()) == ([], [])


@pytest.mark.cloud
def test_what_a_bucket_cannot_do_is_refused_up_front(bucket, capsys):
    for arguments, cause in (
        ([bucket.url, "--parts", "local"], "needs a directory"),
        ([f"{bucket.url}-gone"], "no such bucket"),
        (["hdfs://somewhere"], "can't reach hdfs://somewhere"),
    ):
        assert main(["bench", *arguments, *TINY]) == 2
        assert cause in capsys.readouterr().err
