"""`dcp.save`, `async_save` and `load` under the switch, on real ranks, with stock's loader as the oracle."""

import errno
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

from megatron_plugin import FastCkptError, install
from megatron_plugin.timing.reporter import reporter
from tests.support import faults
from tests.support.ranks import on_ranks

COLLECTIVES = ("all_reduce", "gather_object", "broadcast_object_list", "scatter_object_list")


def log(run):
    reporter.flush()
    lines = map(json.loads, (run / "fast_ckpt_log.jsonl").read_text().splitlines())
    return [line for line in lines if line["event"] != "alert"]


class Progress:
    def __init__(self, seen):
        self.seen = seen

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def state_of(version, mesh, rows=9):
    values = torch.arange(rows * 4.0).view(rows, 4) + version
    return {
        "model": {
            "sharded": distribute_tensor(values, mesh, [Shard(0)], src_data_rank=None),
            "replicated": distribute_tensor(values, mesh, [Replicate()], src_data_rank=None),
            "one row": distribute_tensor(values[:1], mesh, [Shard(0)], src_data_rank=None),
            "plain": torch.nn.Parameter(values.T),
        },
        "groups": [{"lr": version / 10, "step": torch.tensor(version)}],
        "progress": Progress(list(range(version**3))),  # outgrows its slot
    }


def assert_loads(load, path, version, mesh, rows=9, **options):
    expected, found = state_of(version, mesh, rows), state_of(0, mesh, rows)
    load(found, checkpoint_id=path, **options)
    assert found.pop("progress").seen == expected.pop("progress").seen
    for state in (expected, found):
        state["model"] = {key: getattr(t, "to_local", t.detach)() for key, t in state["model"].items()}
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def save_and_load(rank, run, asynchronous):
    mesh, stock_load = init_device_mesh("cpu", (2,)), dcp.load
    stocks = dcp.save(state_of(1, mesh), checkpoint_id=run / "stock")
    install()
    planned = []
    for version, rows in ((1, 9), (2, 9), (3, 12), (4, 9), (20, 9)):
        path, state = run / f"step-{version}/model", state_of(version, mesh, rows)
        with mock.patch.object(dist, "gather_object", wraps=dist.gather_object) as gathers:
            result = (dcp.async_save if asynchronous else dcp.save)(state, checkpoint_id=path)
        planned.append(gathers.called)
        state["model"]["sharded"].to_local().zero_()
        metadata = result.result() if asynchronous else result
        faults.assert_our_writer_ran(path)
        assert {info.relative_path for info in metadata.storage_data.values()} == set(faults.data_files(path))
        assert type(pickle.loads(pickle.dumps(metadata))) is dcp.Metadata
        assert metadata.planner_data == stocks.planner_data
        assert rows != 9 or metadata.state_dict_metadata == stocks.state_dict_metadata
        for load in (stock_load, dcp.load):
            assert_loads(load, path, version, mesh, rows)
    assert planned == [True, False, True, False, True]
    reporter.flush()


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
def test_saves_keep_their_plans_match_stock_and_are_logged_under_their_steps(tmp_path, asynchronous):
    on_ranks(save_and_load, 2, tmp_path, asynchronous)
    lines = log(tmp_path)
    assert [(line["step"], line["ranks"], line["asynchronous"]) for line in lines] == [
        (step, 2, asynchronous) for step in (1, 2, 3, 4, 20)
    ]
    assert all(
        line["backend"] != "stock" and 0 < line["blocked_s"] <= line["durable_s"] + 0.01 for line in lines
    )


def in_groups(rank, run):
    install()
    pair = dist.new_group([1, 2])
    state = {f"rank{rank}": torch.full((3,), rank)}
    if rank:
        dcp.save(state, checkpoint_id=run / "pair/iter_0000007", process_group=pair)
        dcp.async_save(state, checkpoint_id=run / "pair/checkpoint-8", process_group=pair).result()
        dcp.load(
            loaded := {"rank2": torch.zeros(3)}, checkpoint_id=run / "pair/checkpoint-8", process_group=pair
        )
        assert loaded["rank2"].tolist() == [2, 2, 2]
    dcp.save(state, checkpoint_id=run / f"alone{rank}/a", no_dist=True)
    dcp.load(state, checkpoint_id=run / f"alone{rank}/a")
    dcp.save(state, checkpoint_id=run / "apart/step-1", use_collectives=False)
    dist.barrier()
    dist.destroy_process_group()
    dcp.async_save(state, checkpoint_id=run / f"alone{rank}/b").result()
    reporter.flush()


def test_the_callers_group_is_honoured_and_so_is_none(tmp_path):
    on_ranks(in_groups, 3, tmp_path)
    assert [(line["step"], line["ranks"]) for line in log(tmp_path / "pair")] == [(7, 2), (8, 2)]
    assert [line["ranks"] for line in log(tmp_path / "apart")] == [3]
    for rank in range(3):
        assert [(line["step"], line["ranks"]) for line in log(tmp_path / f"alone{rank}")] == [(1, 1), (2, 1)]
        faults.assert_our_writer_ran(path := tmp_path / f"alone{rank}/b")
        assert list(dcp.FileSystemReader(path).read_metadata().state_dict_metadata) == [f"rank{rank}"]


def commit_beside_collectives(rank, run):
    install()
    go, threads = threading.Event(), set()
    stager = DefaultStager(StagingOptions(False, False, use_async_staging=False, use_non_blocking_copy=False))
    with faults.before_writes(lambda: go.wait(60)), pytest.MonkeyPatch.context() as patches:
        for name in COLLECTIVES:
            real = getattr(dist, name)
            patches.setattr(
                dist, name, lambda *a, r=real, **k: (threads.add(threading.current_thread()), r(*a, **k))[1]
            )
        patches.setenv("FAST_CKPT_BACKEND", "buffered")
        response = dcp.async_save(
            {f"rank{rank}": torch.ones(3)}, checkpoint_id=run / "step-1", async_stager=stager
        )
        assert not response.done()
        go.set()
        done = torch.zeros(1)
        while done < 2:  # training goes on, and never calls `result`
            dist.all_reduce(done := torch.tensor([float(response.done())]))
    assert threads == {threading.main_thread()} and (run / "step-1/.metadata").exists()


def test_an_async_save_commits_by_itself_with_no_collective_off_the_calling_thread(tmp_path):
    on_ranks(commit_beside_collectives, 2, tmp_path)


def fail_on_one_rank(rank, run, asynchronous):
    install()
    state = {f"rank{rank}": torch.ones(3)}

    def save():
        result = (dcp.async_save if asynchronous else dcp.save)(state, checkpoint_id=run / "step-1")
        return result.result() if asynchronous else result

    failing = faults.failing("pwrite", errno.ENOSPC, where=lambda path: "__1_" in path)
    with failing, pytest.raises(dcp.CheckpointException, match=r"rank 1 .*ENOSPC") as caught:
        save()
    dist.barrier()
    assert isinstance(caught.value, FastCkptError) and not list((run / "step-1").iterdir())
    dist.barrier()
    save()
    with pytest.raises(dcp.CheckpointException, match="already exists"):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(run / "step-1", overwrite=False))


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
def test_a_failure_on_one_rank_reaches_all_and_leaves_nothing(tmp_path, asynchronous):
    on_ranks(fail_on_one_rank, 2, tmp_path, asynchronous)
    assert [line["event"] for line in log(tmp_path)] == ["failure", "save", "failure"]


def lose_a_rank(rank, run):
    install()
    with (
        pytest.MonkeyPatch.context() as patches,
        faults.before_writes(lambda: rank and threading.Event().wait()),
    ):
        patches.setenv("FAST_CKPT_TIMEOUT", "2" if rank == 0 else "600")
        patches.setenv("FAST_CKPT_BACKEND", "buffered")
        saved = dcp.async_save({f"rank{rank}": torch.ones(3)}, checkpoint_id=run / "step-1")
        if rank == 0:
            with pytest.raises(FastCkptError, match="no answer from rank 1"):
                saved.result()
        dist.barrier()  # The other rank's writes must hang until now.


def test_a_silent_rank_is_named_and_nothing_is_committed(tmp_path):
    on_ranks(lose_a_rank, 2, tmp_path)
    assert not (tmp_path / "step-1/.metadata").exists()


class OwnWriter(dcp.FileSystemWriter):
    pass


class OwnReader(dcp.FileSystemReader):
    def read_data(self, plan, planner):
        self.has_read = True
        return super().read_data(plan, planner)


class Doubling(dcp.DefaultSavePlanner):
    def transform_object(self, write_item, value):
        return value * 2


def with_own_parts(rank, run):
    install()
    state = {f"rank{rank}": torch.ones(3)}
    with mock.patch("megatron_plugin.util.notices.logger") as logger:
        dcp.save(state, storage_writer=OwnWriter(run / "step-1"))
        dcp.async_save(state, storage_writer=OwnWriter(run / "step-2")).result()
        dcp.save(state, checkpoint_id=run / "step-3", planner=Doubling())
        dcp.async_save(state, checkpoint_id=run / "step-4", planner=Doubling()).result()
    dcp.load(state, storage_reader=(reader := OwnReader(run / "step-4")))
    assert reader.has_read and state[f"rank{rank}"].tolist() == [2, 2, 2]
    reporter.flush()
    return str(logger.warning.call_args_list).count("OwnWriter is not exactly stock")


def test_what_is_not_exactly_stock_stays_the_users_and_is_timed(tmp_path):
    assert sum(on_ranks(with_own_parts, 2, tmp_path)) == 1
    assert [line["step"] for line in log(tmp_path) if line["bytes"] and line["blocked_s"]] == [1, 2, 3, 4]
    ours = [bool(faults.ranks_with_our_files(tmp_path / f"step-{n}")) for n in (1, 2, 3, 4)]
    assert ours == [False, False, True, True]
    assert [line["backend"] != "stock" for line in log(tmp_path)] == ours


def load_damaged(rank, path):
    dcp.save({"a": torch.ones(5000)}, checkpoint_id=path)
    faults.flip_bit(path / faults.data_files(path)[0], 9000)
    dcp.load({"a": torch.ones(5000)}, checkpoint_id=path)
    install()
    with pytest.raises(dcp.CheckpointException, match="CRC-32"):
        dcp.load({"a": torch.ones(5000)}, checkpoint_id=path)


def test_a_load_finds_the_damage_that_stock_lets_through(tmp_path):
    on_ranks(load_damaged, 1, tmp_path)


def from_threads(rank, run):
    install()

    def save(step):
        dcp.save({"a": torch.full((99_999,), step)}, checkpoint_id=run / f"step-{step}", no_dist=True)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(save, range(18)))
    reporter.flush()


def test_threads_that_save_at_once_get_a_record_each(tmp_path):
    on_ranks(from_threads, 1, tmp_path)
    assert sorted(line["step"] for line in log(tmp_path)) == list(range(18))


def with_moving_shards(rank, run):
    install()
    mesh = init_device_mesh("cpu", (1,))
    for step, rows in enumerate([(0, 2), (2, 0)]):
        local = LocalShardsWrapper(
            [torch.full((2, 2), float(n)) for n in range(2)], [(row, 0) for row in rows]
        )
        state = {"a": DTensor.from_local(local, mesh, [Shard(0)], shape=torch.Size([4, 2]), stride=(2, 1))}
        dcp.save(state, checkpoint_id=run / f"step-{step}")
        dcp.load(loaded := {"a": torch.zeros(4, 2)}, checkpoint_id=run / f"step-{step}")
        assert loaded["a"][rows[1], 0] == 1


def test_shards_that_move_inside_a_dtensor_get_a_new_plan(tmp_path):
    on_ranks(with_moving_shards, 1, tmp_path)
