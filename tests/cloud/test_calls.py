"""Every way to save and load, on a URL. The oracle is the stock loader, on another client's download."""

import json
import os
import pickle
import re
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing

import megatron_plugin
from megatron_plugin import (
    DamagedCheckpointError,
    FastCkptConfig,
    FastCkptError,
    FastLoadStrategy,
    FastReader,
    FastSaveStrategy,
    FastWriter,
    async_save_and_time,
    save_and_time,
)
from megatron_plugin.engine.resources import shared_resources
from megatron_plugin.stores import base, store_at
from megatron_plugin.stores.objects import addresses
from megatron_plugin.timing.reporter import reporter
from tests.support.faults import assert_our_writer_ran
from tests.support.ranks import on_ranks
from tests.support.sharded import load, load_like, model, split, whole
from tests.support.tensors import assert_same_bits, blank_like

pytestmark = pytest.mark.cloud

LARGE = 48_000  # rows, which make 23 MB


def save_in_every_way(rank, url, variables):
    os.environ.update(variables)
    state = model(1, LARGE)
    record = save_and_time({**split(state), "note": "kept"}, f"{url}/sync", step=1)
    pending = async_save_and_time(split(changed := model(1, LARGE)), f"{url}/async", step=2)
    changed["big"].zero_()
    pending.wait()
    dist_checkpointing.save(split(state), f"{url}/strategy", FastSaveStrategy())
    for name in ("sync", "async", "strategy"):
        loaded = load(split(blank_like(state), axis=1), f"{url}/{name}", FastLoadStrategy(), strict="log_all")
        assert loaded.pop("note", "kept") == "kept"
        assert_same_bits(loaded, {key: shard.data for key, shard in split(state, axis=1).items()})
    reporter.flush()
    return record


def test_megatrons_calls_on_two_ranks(bucket, tmp_path, one_rank):
    record, _ = on_ranks(save_in_every_way, 2, f"{bucket.url}/a b+c/ü%20#?", bucket.variables)
    assert record.backend == "object" and record.bytes > 23e6 and not bucket.uploads()
    copy = bucket.download("a b+c/ü%20#?", tmp_path)
    for name in ("sync", "async", "strategy"):
        assert_our_writer_ran(copy / name)
        assert_same_bits(load_like(model(1, LARGE), copy / name), model(1, LARGE))
    assert [json.loads(line)["step"] for line in (copy / "fast_ckpt_log.jsonl").read_text().splitlines()] == [
        1,
        2,
    ]


def test_a_whole_bucket_is_a_directory_too(bucket, tmp_path, one_rank, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for version in (1, 2):
        save_and_time(whole(model(version)), f"{bucket.url}/", step=version)
        assert_same_bits(load_like(model(0), bucket.url, FastLoadStrategy()), model(version))
    reporter.flush()
    assert "fast_ckpt_log.jsonl" in bucket.listing() and not list(tmp_path.iterdir())


def test_dcps_writer_and_reader_find_a_flipped_bit(bucket, tmp_path):
    url, state = f"{bucket.url}/step-1", model(1, LARGE)
    dcp.save(state, storage_writer=pickle.loads(pickle.dumps(FastWriter(url))))
    dcp.load(ours := blank_like(state), storage_reader=FastReader(url))
    dcp.load(stocks := blank_like(state), checkpoint_id=bucket.download("step-1", tmp_path))
    assert_same_bits(ours, state)
    assert_same_bits(stocks, state)
    content = bytearray(bucket.get(key := bucket.listing("step-1/__")[0]))
    content[len(content) // 2] ^= 1
    bucket.put(key, bytes(content))
    with pytest.raises(dcp.CheckpointException, match=r"big in s3://.* is damaged"):
        dcp.load(blank_like(state), storage_reader=FastReader(url))


def through_the_switch(rank, url, variables):
    os.environ.update(variables)
    megatron_plugin.install()
    dcp.save(state := model(1), checkpoint_id=f"{url}/step-1")
    dcp.async_save(state, checkpoint_id=f"{url}/step-2").result()
    dist_checkpointing.save(whole(state), f"{url}/global_step_3/actor")
    dcp.load(loaded := blank_like(state), checkpoint_id=f"{url}/step-2")
    assert_same_bits(loaded, state)
    assert_same_bits(load_like(state, f"{url}/global_step_3/actor"), state)
    reporter.flush()


def test_the_switch(bucket, tmp_path):
    on_ranks(through_the_switch, 2, f"{bucket.url}/run", bucket.variables)
    copy = bucket.download("run", tmp_path)
    for name in ("step-1", "step-2", "global_step_3/actor"):
        assert_our_writer_ran(copy / name)
    lines = map(json.loads, (copy / "fast_ckpt_log.jsonl").read_text().splitlines())
    assert [(line["step"], line["backend"]) for line in lines] == [(step, "object") for step in (1, 2, 3)]


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize(("limit", "used"), [(48 << 20, 32 << 20), (4 << 20, 24 << 20)])
def test_parts_are_sent_from_blocks_within_the_staging_limit(
    bucket, one_rank, caplog, asynchronous, limit, used
):
    state, strategy = model(1, 3 * LARGE), FastSaveStrategy(FastCkptConfig(staging_limit=limit))
    save = (lambda *a, **k: async_save_and_time(*a, **k).wait()) if asynchronous else save_and_time
    strategy.prepare(whole(state))
    for step in (1, 2):
        save(whole(state), f"{bucket.url}/{step}", step=step, strategy=strategy)
    assert len(strategy._checkpointer.resources.pool) * (4 << 20) == used, "16 MiB are left to the client"
    assert ("staging_limit is too low" in caplog.text) == (used > limit)
    assert_same_bits(load_like(state, f"{bucket.url}/2", FastLoadStrategy()), state)


@pytest.mark.parametrize(("limit", "block", "kept"), [(None, 8 << 20, 0), (24 << 20, 4 << 20, 6)])
def test_a_load_asks_for_large_ranges_where_the_limit_allows_and_then_frees_them(
    bucket, proxy, one_rank, limit, block, kept
):
    save_and_time(whole(state := {"w": torch.randn(10 << 20)}), url := f"{bucket.url}/1", step=1)
    ranges, config = [], FastCkptConfig(staging_limit=limit)
    proxy.fault = lambda request: (
        ranges.append(request.headers["range"]) if ".distcp" in request.path else None
    )
    assert_same_bits(load_like(state, url, FastLoadStrategy(config)), state)
    assert (
        block / 2
        < max(int(end) - int(start) for start, end in re.findall(r"(\d+)-(\d+)", str(ranges)))
        < block
    )
    resources = shared_resources(config)
    assert len((resources.with_larger_blocks or resources).pool) == kept


def test_a_file_with_too_many_parts_gets_larger_ones(bucket, proxy, one_rank, monkeypatch):
    target = store_at(bucket.url).target("auto")
    for size in (80 << 30, 5 << 40):
        assert size / target.part_size(0) > 10_000 >= size / target.part_size(size)
    monkeypatch.setattr(base, "_MAX_PARTS", 2)
    parts, state = [], model(1, 2 * LARGE)
    proxy.fault = lambda request: parts.append(len(request.body)) if request.is_part else None
    save_and_time(
        whole(state),
        f"{bucket.url}/1",
        step=1,
        strategy=FastSaveStrategy(FastCkptConfig(staging_limit="4MiB")),
    )
    assert len(parts) == 2 and min(parts) > 20e6
    assert_same_bits(load_like(state, f"{bucket.url}/1", FastLoadStrategy()), state)


def test_more_objects_than_one_page_of_a_listing(bucket, one_rank):
    state = {f"weight {n}": torch.full([4], n) for n in range(1010)}
    many = FastSaveStrategy(FastCkptConfig(files_per_rank=2020))
    save_and_time(whole(state), url := f"{bucket.url}/run/1", step=1, strategy=many)
    assert len(bucket.listing("run/1/__")) > 1000 and len(store_at(url).entries()) == len(
        bucket.listing("run/1/")
    )
    assert_same_bits(load_like(state, url, FastLoadStrategy()), state)
    bucket.delete(bucket.listing("run/1/__")[-1])
    with pytest.raises(DamagedCheckpointError, match="is missing"):
        load_like(state, url, FastLoadStrategy())
    save_and_time(whole(state), url, step=1)
    assert len(bucket.listing("run/1/__")) == 1


def test_a_profile_gives_the_keys_and_the_endpoint(bucket, tmp_path, monkeypatch):
    keys = [f"{name.lower()} = {os.environ[name]}" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    (tmp_path / "config").write_text("\n".join(["[profile lab]", f"endpoint_url = {bucket.endpoint}", *keys]))
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    store_at(bucket.url).write("note", b"here")
    assert bucket.get("note") == b"here"


def test_without_the_extra_the_error_says_what_to_install(bucket, one_rank, monkeypatch):
    monkeypatch.setattr(addresses, "_is_installed", lambda package: False)
    with pytest.raises(FastCkptError, match=r"pip install 'megatron-fast-ckpt\[cloud\]'"):
        save_and_time(whole(model(1)), f"{bucket.url}/1", step=1)


def test_a_url_that_fsspec_serves_stays_its_own(monkeypatch):
    dcp.save(state := model(1), storage_writer=FastWriter("memory://run/1"))
    dcp.load(loaded := blank_like(state), checkpoint_id="memory://run/1")
    assert_same_bits(loaded, state)
    assert store_at("s3://bucket/run")
    monkeypatch.setitem(sys.modules["fsspec.config"].conf, "s3", {"endpoint_url": "http://127.0.0.1:2"})
    assert not store_at("s3://bucket/run")
