"""What other tools see of a save. Each case runs through stock, and then through the switch."""

import os
import pickle
import re
import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from megatron_plugin import FastCkptConfig, FastWriter, install
from megatron_plugin.engine.device import Device
from megatron_plugin.engine.resources import IoResources
from tests.support import faults
from tests.support.ranks import on_ranks

both = pytest.mark.parametrize("ours", [False, True], ids=["stock", "ours"])
planners = pytest.mark.parametrize("own_planner", [False, True], ids=["default planner", "own planner"])


class Watching(dcp.DefaultSavePlanner):
    def set_up_planner(self, state_dict, storage_meta=None, is_coordinator=False):
        self.storage_meta = storage_meta
        super().set_up_planner(state_dict, storage_meta, is_coordinator)


def begin(ours):
    os.environ["FAST_CKPT_TIMEOUT"] = "20"
    if ours:
        install()


def stock_load(state, path):
    getattr(dcp.load, "stock_function", dcp.load)(state, checkpoint_id=path, no_dist=True)
    return {key: tensor.tolist() for key, tensor in state.items()}


def save_replicas(rank, path, ours, own_planner):
    begin(ours)
    names = []
    for version in (1.0, 2.0):
        dcp.save(
            {"w": torch.full((2,), version)}, checkpoint_id=path, planner=Watching() if own_planner else None
        )
        names.append(sorted(os.listdir(path)))
        assert stock_load({"w": torch.zeros(2)}, path) == {"w": [version] * 2}
        dist.barrier()
    assert bool(faults.ranks_with_our_files(path)) == ours
    return names


@both
@planners
def test_files_have_stocks_names_and_each_rank_has_one(tmp_path, ours, own_planner):
    (new, replaced), _ = on_ranks(save_replicas, 2, tmp_path / "step-1", ours, own_planner)
    assert new == [".metadata", "__0_0.distcp", "__1_0.distcp"]
    assert all(re.fullmatch(r"__[01]_\d+\.distcp", name) for name in replaced[1:]) and len(replaced) <= 3


def look_at_storage_meta(rank, path, ours, own_planner):
    begin(ours)
    for _ in range(2):
        writer, planner = dcp.FileSystemWriter(path), Watching() if own_planner else None
        result = dcp.save({"w": torch.ones(2)}, storage_writer=writer, planner=planner)
        expected = dcp.metadata.StorageMeta(checkpoint_id=path, save_id=writer.save_id)
        assert result.storage_meta == pickle.loads((path / ".metadata").read_bytes()).storage_meta == expected
        assert not planner or planner.storage_meta == expected
    assert dcp.save({"w": torch.ones(2)}, checkpoint_id=str(path)).storage_meta.checkpoint_id == Path(path)
    assert bool(faults.ranks_with_our_files(path)) == ours
    with pytest.raises(
        dcp.CheckpointException, match=r"Checkpoint already exists and self\.overwrite=False\."
    ):
        dcp.save(
            {"w": torch.ones(2)}, storage_writer=dcp.FileSystemWriter(path, overwrite=False), planner=planner
        )


@both
@planners
def test_storage_meta_and_the_refusal_to_overwrite_are_stocks(tmp_path, ours, own_planner):
    on_ranks(look_at_storage_meta, 1, tmp_path / "step-1", ours, own_planner)


def save_apart(rank, root, ours, own_planner):
    begin(ours)
    with mock.patch("megatron_plugin.util.notices.logger") as logger:
        for version in (1.0, 2.0):
            state, planner = {f"rank{rank}": torch.full((2,), version)}, Watching() if own_planner else None
            dcp.save(state, checkpoint_id=root / f"rank{rank}/step-1", planner=planner)
    return str(logger.warning.call_args_list).count("directory of its own")


@both
@planners
def test_ranks_save_into_directories_of_their_own_that_are_merged_later(tmp_path, ours, own_planner):
    assert sum(on_ranks(save_apart, 2, tmp_path, ours, own_planner)) == ours
    for rank in range(2):
        shutil.copytree(tmp_path / f"rank{rank}/step-1", tmp_path / "merged", dirs_exist_ok=True)
    state = {"rank0": torch.zeros(2), "rank1": torch.zeros(2)}
    assert stock_load(state, tmp_path / "merged") == {"rank0": [2, 2], "rank1": [2, 2]}
    assert bool(faults.ranks_with_our_files(tmp_path / "merged")) == ours
    assert own_planner or len(faults.data_files(tmp_path / "merged")) == 2


def ask_for_us_apart(rank, root):
    install()
    writer = FastWriter(root / f"rank{rank}", FastCkptConfig(timeout=1))
    with pytest.raises(dcp.CheckpointException, match="must be the same shared storage"):
        dcp.save({f"rank{rank}": torch.ones(2)}, storage_writer=writer)


def test_whoever_names_our_writer_is_still_refused_directories_of_their_own(tmp_path):
    on_ranks(ask_for_us_apart, 2, tmp_path)
    assert not list(tmp_path.rglob(".metadata"))


def held_storage(gate):
    """Both writers sync their data files."""
    return faults.intercept("fsync", lambda real, file: (gate.wait(60), real(file))[1])


def save_twice_in_a_row(rank, root, ours):
    begin(ours)
    state = {"w": torch.ones(300_000)}
    with faults.before_writes((gate := threading.Event()).wait), held_storage(gate):
        release = threading.Timer(15, gate.set)
        release.start()
        first = dcp.async_save(state, checkpoint_id=root / "step-1/model", no_dist=True)
        state["w"] += 1
        second = dcp.async_save(state, checkpoint_id=root / "step-1/optimizer", no_dist=True)
        state["w"] += 1
        assert not gate.is_set()
        gate.set()
        first.result(), second.result()
    for value, name in ((1, "model"), (2, "optimizer")):
        assert set(stock_load({"w": torch.zeros(300_000)}, root / "step-1" / name)["w"]) == {value}
        assert bool(faults.ranks_with_our_files(root / "step-1" / name)) == ours


@both
def test_an_async_save_does_not_wait_for_one_to_another_directory(tmp_path, ours):
    on_ranks(save_twice_in_a_row, 1, tmp_path, ours)


def stage_beside_training(rank, path, ours):
    begin(ours)
    stager = DefaultStager(StagingOptions(False, False, use_async_staging=True, use_non_blocking_copy=False))
    stager._staging_executor.submit((gate := threading.Event()).wait)
    response = dcp.async_save({f"rank{rank}": torch.ones(2)}, checkpoint_id=path, async_stager=stager)
    assert not response.staging_completion.done()
    gate.set()
    response.upload_completion.result()
    assert faults.ranks_with_our_files(path) == ({0, 1} if ours else set())


@both
def test_a_stager_that_copies_beside_training_goes_on_doing_so(tmp_path, ours):
    on_ranks(stage_beside_training, 2, tmp_path / "step-1", ours)


def watch_cuda_calls(rank, path):
    install()
    threads = []
    with mock.patch.object(Device, "synchronize", lambda _: threads.append(threading.current_thread())):
        dcp.async_save({"w": torch.ones(2)}, checkpoint_id=path, planner=Watching()).result()
        dcp.save({"w": torch.ones(2)}, checkpoint_id=path, planner=Watching())
    assert threads == [threading.current_thread()]
    faults.assert_our_writer_ran(path)


def test_torchs_background_thread_makes_no_cuda_call_in_our_writer(tmp_path):
    on_ranks(watch_cuda_calls, 1, tmp_path / "step-1")


def test_memory_that_another_thread_lets_go_is_unpinned_by_the_one_that_pinned_it():
    resources, threads = IoResources(FastCkptConfig()), []
    with mock.patch.object(Device, "pin", lambda *_: lambda: threads.append(threading.current_thread())):
        resources.reserve(1 << 20, pinned=True)
        (other := threading.Thread(target=resources.release)).start()
        other.join()
        resources.reserve(1 << 20, pinned=True)
    assert threads == [threading.current_thread()]


def load_with_own_reader(rank, path, ours):
    begin(ours)
    dcp.save({"w": torch.ones(2)}, checkpoint_id=path)
    reader = dcp.FileSystemReader(path.parent)
    first_id, planner = reader.load_id, NotingLoadId()
    dcp.load({"w": torch.zeros(2)}, checkpoint_id=path, storage_reader=reader, planner=planner)
    assert first_id != reader.load_id == planner.load_id
    assert reader.path == path and reader.storage_data == reader.read_metadata().storage_data


class NotingLoadId(dcp.DefaultLoadPlanner):
    def set_up_planner(self, state_dict, metadata=None, is_coordinator=False):
        self.load_id = metadata.storage_meta.load_id
        super().set_up_planner(state_dict, metadata, is_coordinator)


@both
def test_a_load_leaves_its_id_and_storage_data_on_the_callers_reader(tmp_path, ours):
    on_ranks(load_with_own_reader, 1, tmp_path / "step-1", ours)
