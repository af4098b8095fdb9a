"""Thread counts follow the CPU budget, and the caller's own stay as they were."""

import errno
import logging
import os
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatron_plugin import FastCkptConfig, FastWriter
from megatron_plugin.engine import budget
from megatron_plugin.stores.base import Storage
from tests.support import faults


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(cpus, *, launcher_cpus=None, ranks=1, files=None, groups="0::/job/step\n"):
        monkeypatch.setattr(
            os, "sched_getaffinity", lambda pid: range(launcher_cpus or cpus if pid else cpus)
        )
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
        monkeypatch.setattr(budget, "_CGROUP_ROOT", tmp_path)
        monkeypatch.setattr(budget, "_OWN_CGROUPS", tmp_path / "own")
        for name, content in {"own": groups, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)

    return set_up


V1_QUOTA = {"cpu,cpuacct/job/cpu.cfs_quota_us": "800000", "cpu,cpuacct/job/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("setting", "share"),
    [
        ({"cpus": 192, "files": {"job/cpu.max": "800000 100000", "job/step/cpu.max": "max 100000"}}, (8, 1)),
        ({"cpus": 192, "files": V1_QUOTA, "groups": "3:cpu,cpuacct:/job\n"}, (8, 1)),
        ({"cpus": 192, "files": {"cpu.max": "50000 100000"}}, (1, 1)),
        ({"cpus": 192, "ranks": 8}, (192, 8)),
        ({"cpus": 24, "launcher_cpus": 192, "ranks": 8}, (24, 1)),  # pinned to CPUs of its own
        ({"cpus": 96, "launcher_cpus": 192, "ranks": 8}, (96, 4)),  # pinned to a socket
        ({"cpus": 1, "ranks": 8}, (1, 8)),
    ],
)
def test_the_budget_follows_quota_affinity_and_ranks(machine, setting, share):
    machine(**setting)
    assert budget.cpu_share() == share
    for storage in Storage:
        assert min(budget.threads(FastCkptConfig(), storage)) >= 1


def test_the_formula_and_its_debug_line(machine, caplog):
    machine(192, ranks=4)
    with caplog.at_level(logging.DEBUG, "megatron_plugin"):
        assert budget.threads(FastCkptConfig(writers=3, cpu_fraction=0.25), Storage.LOCAL) == (3, 4)
    assert (
        "cpus=192 cpu_fraction=0.25 local_ranks=4 storage=local -> writers=3 intra_op_parallelism=4"
        in caplog.text
    )


def test_writers_suit_the_storage_and_the_ranks_on_the_node(machine):
    machine(64)
    alone = {storage: budget.threads(FastCkptConfig(), storage).writers for storage in Storage}
    machine(64, ranks=8)
    assert (
        alone[Storage.NETWORK]
        > alone[Storage.LOCAL]
        > budget.threads(FastCkptConfig(), Storage.LOCAL).writers
    )


def test_staging_is_limited_by_the_cgroup_and_shared_among_ranks(machine):
    files = {"job/memory.max": "1000", "job/memory.current": "400", "job/memory.stat": "inactive_file 200\n"}
    machine(8, ranks=4, files=files)
    assert budget.staging_limit(FastCkptConfig()) == 100


def threads_in_a_new_thread():
    found = []
    thread = threading.Thread(target=lambda: found.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    return found[0]


@pytest.fixture
def five_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(5)
    yield
    torch.set_num_threads(before)


def test_writers_run_under_the_cap(tmp_path, five_threads):
    """Without the cap they would have the caller's five."""
    seen = set()
    with faults.before_writes(lambda: seen.add(torch.get_num_threads())):
        config = FastCkptConfig(intra_op_parallelism=3, block_size="64KiB")
        dcp.save({"a": torch.ones(500_000)}, storage_writer=FastWriter(tmp_path, config))
    assert seen == {3}
    assert torch.get_num_threads() == threads_in_a_new_thread() == 5


def test_the_callers_threads_are_unchanged_after_an_error(tmp_path, five_threads):
    with faults.failing("pwrite", errno.EIO), pytest.raises(dcp.CheckpointException):
        dcp.save(
            {"a": torch.ones(5)}, storage_writer=FastWriter(tmp_path, FastCkptConfig(intra_op_parallelism=1))
        )
    assert torch.get_num_threads() == threads_in_a_new_thread() == 5
