"""The public `Run` on two ranks, each a node with a directory of its own."""

import shutil
import socket

import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from megatron_plugin import FastCkptError, Run
from megatron_plugin.timing.reporter import reporter
from tests.run.loops import logged, restart, steps_in
from tests.run.loops import save as save_parts
from tests.support import faults
from tests.support.ranks import on_ranks
from tests.support.sharded import model, split
from tests.support.tensors import assert_same_bits


def on_node(rank, root, **settings):
    socket.gethostname = lambda: "ab"[rank]
    return Run(root / "run", local_dir=root / "ab"[rank], local_interval=1, **settings)


def rows(version):
    whole = torch.arange(40_000.0).view(200, 200) + version
    return {"rows": distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)])}


def train(rank, root, asynchronous):
    with on_node(rank, root) as run:
        assert resume(run, rank) == 0
        for number in (1, 2, 3):
            assert number == 1 or run.local_save_due(number)
            with run.step(number, local=number > 1, asynchronous=asynchronous) as step:
                step.save(rows(number), "model")
                step.save(rows(-number), "optimizer")
                step.write(f"rank-{rank}", bytes([rank, number]))
                step.write("from-all", b"same")
            run.wait()


def resume(run, rank):
    def load(checkpoint):
        for name, version in (("model", checkpoint.step), ("optimizer", -checkpoint.step)):
            loaded = checkpoint.load(rows(0), name)
            assert torch.equal(loaded["rows"].to_local(), rows(version)["rows"].to_local())
        assert checkpoint.read(f"rank-{rank}") == bytes([rank, checkpoint.step])

    return run.resume(load)


def survive(rank, root, asynchronous):
    def after(mishap, **settings):
        dist.barrier()
        if rank == 0:
            mishap()
        dist.barrier()
        with on_node(rank, root, **settings) as run:
            return resume(run, rank)

    def flip(node):
        (file,) = (root / node).glob("*/iter_*3/optimizer/__1_0.distcp")
        faults.flip_bit(file, 40_000)

    def leave_each_node_only_its_own_shards():
        for node, other in (("a", 1), ("b", 0)):
            for file in (root / node).glob(f"*/iter_*3/*/__{other}_0.distcp"):
                file.unlink()

    train(rank, root, asynchronous)
    steps = [
        after(lambda: shutil.rmtree(root / "a")),
        after(lambda: shutil.rmtree(root / "b")),
        after(lambda: flip("b")),
        after(leave_each_node_only_its_own_shards, replicas=0),
        after(lambda: flip("b")),
    ]
    reporter.flush()
    return steps


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
def test_a_local_step_of_several_saves_and_files_survives_the_loss_of_any_one_copy(tmp_path, asynchronous):
    assert on_ranks(survive, 2, tmp_path, asynchronous) == [[3, 3, 3, 3, 1]] * 2
    assert steps_in(tmp_path / "run") == ["step-1"]
    assert [load.get("tier") for load in logged(tmp_path / "run", "load")][:4] == ["local"] * 4
    assert "optimizer/__1_0.distcp" in logged(tmp_path / "run", "alert")[-1]["text"]


def disagree(rank, root):
    with Run(root) as run:
        with pytest.raises(FastCkptError, match="rank 1 has written seed with other"), run.step(1) as step:
            step.write("seed", bytes([rank]))
        save_parts(run, 1, 5)


def test_two_ranks_that_write_one_file_differently_get_an_error(tmp_path):
    on_ranks(disagree, 2, tmp_path)
    assert restart(tmp_path) == (1, 5)


def with_megatrons_shards(rank, root):
    def check(loaded, version):
        assert loaded.pop("version") == version
        assert_same_bits(loaded, {key: shard.data for key, shard in split(model(version, 480)).items()})

    with on_node(rank, root) as run:
        for number in (1, 2):
            assert number == 1 or run.local_save_due(number)
            with run.step(number, local=number == 2, asynchronous=number == 2) as step:
                step.save({**split(model(number, 480)), "version": number})
    with on_node(rank, root) as run:
        assert run.resume(lambda checkpoint: check(checkpoint.load(split(model(0, 480))), 2)) == 2
    check(dist_checkpointing.load(split(model(0, 480)), str(root / "run/step-1/state")), 1)


def test_a_step_takes_megatrons_sharded_state_on_both_tiers(tmp_path):
    on_ranks(with_megatrons_shards, 2, tmp_path)
    assert steps_in(tmp_path / "run") == ["step-1"]
