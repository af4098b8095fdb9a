"""Two ranks, each a node with a directory of its own."""

import contextlib
import errno
import json
import os
import shutil
import socket
import threading
from unittest import mock

import pytest
import torch.distributed as dist

from megatron_plugin.engine import budget
from megatron_plugin.local.manifest import read_manifest
from megatron_plugin.stores.posix import PosixStore
from megatron_plugin.timing.reporter import reporter
from tests.support import faults
from tests.support.crash import Disk, read_journal, recording
from tests.support.nodes import local_steps
from tests.support.ranks import on_ranks
from tests.support.sharded import load, model, whole
from tests.support.tensors import assert_same_bits
from tests.support.trainer import ROWS, Trainer


def node(rank, root, run="run", **settings):
    socket.gethostname = lambda: "ab"[rank]
    settings = {"local_interval": 1, "backend": "buffered"} | settings
    return Trainer(root / run, local_dir=root / "ab"[rank], log_file=root.parent / "log", **settings)


def alerts(root):
    lines = map(json.loads, (root.parent / "log").read_text().splitlines())
    return [f"{line['title']}: {line['text']}" for line in lines if line["event"] == "alert"]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


def record_local_saves(rank, root, journal):
    with recording(str(root), journal) as mark:
        trainer = node(rank, root)
        trainer.resume()
        for step in (1, 2, 3):
            trainer.save_locally(step, step, asynchronous=step == 2)
            if rank == 0:
                mark(step)
            dist.barrier()
        trainer.tier._space.wait()


def newest_on(disk):
    """With two nodes, each alone must hold a whole step. Stock loads it."""
    manifests = {
        path: read_manifest(PosixStore(path)) for path in sorted(disk.glob("*/iter_*"), reverse=True)
    }
    for path in (path for path, manifest in manifests.items() if manifest):
        loaded = load(whole(model(99, ROWS)), path, validate_access_integrity=False)
        assert_same_bits(loaded, model(version := loaded.pop("version"), ROWS))
        return version
    return 0


def test_a_kill_at_any_point_of_a_local_save_leaves_the_previous_step_on_each_node(root, one_rank):
    on_ranks(record_local_saves, 2, root, root.parent / "journal")
    disk, committed, seen, after = Disk(), 0, set(), root.parent / "after"
    journal = list(read_journal(root.parent / "journal"))
    for call, *details in journal:
        if call == "mark":
            (committed,) = details
        else:
            disk.apply(call, *details)
        disk.write_out(after, keeps_data=True, keeps_name=lambda: True)
        steps = {newest_on(after / name) for name in "ab"}
        assert steps <= {committed, committed + 1}, (call, details[:1])
        assert all(sum(any(path.iterdir()) for path in (after / n).glob("*/*iter_*")) <= 2 for n in "ab")
        seen |= steps
        shutil.rmtree(after)
    assert seen == {0, 1, 2, 3} and len(journal) > 150


def with_a_broken_peer(rank, root, how, asynchronous):
    trainer, stalled = node(rank, root, timeout=2, staging_limit="128KiB"), threading.Event()
    trainer.resume()
    trainer.save_locally(1, 1)
    if rank == 1 and how == "dead":
        trainer.tier.nodes.close()

    def stall(real, *arguments):
        stalled.wait(60)
        return real(*arguments)

    with faults.intercept("pwrite", stall, where=lambda path: how == "stalled" and "/.__0_" in path):
        trainer.save_locally(2, 2, asynchronous=asynchronous)
        trainer.save(3, 3, asynchronous=asynchronous)
    stalled.set()
    reporter.flush()


@pytest.mark.parametrize("asynchronous", [False, True], ids=["sync", "async"])
@pytest.mark.parametrize("how", ["dead", "stalled"])
def test_a_broken_peer_is_an_alert_and_costs_neither_the_previous_step_nor_a_shared_save(
    root, one_rank, how, asynchronous
):
    on_ranks(with_a_broken_peer, 2, root, how, asynchronous)
    (alert,) = alerts(root)
    assert alert.startswith("Local checkpoint failed: Step 2") and "b:iter_0000002" in alert
    assert [newest_on(root / name) for name in "ab"] == [1, 1] and Trainer(root / "run").resume() == 3


def hold_the_state_once(rank, root):
    trainer = node(rank, root)
    trainer.resume()
    trainer.save(1, 1, asynchronous=True)
    slots = len(pool := trainer.checkpointer.resources.pool)
    trainer.save_locally(2, 2, asynchronous=True)
    assert trainer.tier._writer.resources.pool is pool and len(pool) <= slots + 1


def test_both_tiers_and_the_copies_share_one_snapshots_memory(root):
    on_ranks(hold_the_state_once, 2, root)


def expect_too_much(rank, root):
    node(rank, root).tier.expect(shutil.disk_usage(root).free)
    reporter.flush()


def test_a_directory_that_is_too_small_is_named(root):
    on_ranks(expect_too_much, 2, root)
    (alert,) = alerts(root)
    assert alert.startswith("local_dir is too small") and " a has " in alert and " b has " in alert


def test_one_node_works_without_copies_and_says_so(root, one_rank, caplog):
    trainer = Trainer(root / "run", local_dir=root / "a", local_interval=1)
    trainer.resume()
    trainer.save_locally(1, 7)
    assert "this job has 1 node(s), so local checkpoints get 0 copies" in caplog.text
    assert Trainer(root / "run", local_dir=root / "a").resume() == 7


def test_a_ram_disk_counts_against_the_memory_budget(root, one_rank):
    trainer = Trainer(root / "run", local_dir=(ram := f"/dev/shm/fast-ckpt-test-{os.getpid()}"))
    try:
        with mock.patch.object(budget, "_cgroup_free_memory", lambda: [1 << 30]):
            trainer.tier.expect(256 << 20)
        assert trainer.checkpointer.resources.staging_limit == 256 << 20
    finally:
        shutil.rmtree(ram)


def test_another_runs_steps_are_never_loaded_and_go_once_that_run_is_deleted_or_further(root, one_rank):
    def start(run):
        trainer = Trainer(root / run, local_dir=root / "a", local_interval=1)
        version = trainer.resume()
        trainer.tier.expect(0)
        return trainer, version

    (first := start("old/first")[0]).save_locally(1, 7)
    assert start("second")[1] is None and local_steps(root / "a") == [1]
    first.save(2, 8)
    assert start("second")[1] is None and local_steps(root / "a") == []
    first.save_locally(3, 9)
    shutil.rmtree(root / "old")
    assert start("second")[1] is None and len(os.listdir(root / "a")) == 1 and local_steps(root / "a") == []


def restart_on_a_bad_disk(rank, root, call, code):
    trainer = node(rank, root)
    trainer.resume()
    trainer.save(1, 1)
    trainer.save_locally(2, 2)
    trainer.tier._space.wait()
    restarted = node(rank, root) if code != errno.EROFS else None
    if call == "preadv":  # only once the check has passed
        load = restarted.run.load_shards
        restarted.run.load_shards = lambda *arguments: (armed.append(1), load(*arguments))[1]
    armed = [] if call == "preadv" else [1]
    with faults.failing(call, code, where=lambda path: armed and path.startswith(f"{root}/b")):
        version = (restarted or node(rank, root)).resume()
    reporter.flush()
    return version


@pytest.mark.parametrize(
    ("call", "code", "step", "alert"),
    [
        ("pwrite", errno.ENOSPC, 2, None),
        ("preadv", errno.EIO, 1, "Local checkpoints are missing"),
        ("chmod", errno.EROFS, 1, "This job makes none"),
    ],
    ids=["full", "unreadable", "read-only"],
)
def test_one_bad_disk_stops_no_resume(root, call, code, step, alert):
    assert on_ranks(restart_on_a_bad_disk, 2, root, call, code) == [step, step]
    assert [alert in text for text in alerts(root)] == [True] * bool(alert)


def with_a_hung_disk(rank, root):
    trainer, never = node(rank, root, timeout=2), threading.Event()
    trainer.resume()
    trainer.save_locally(1, 1)
    is_hung = {"where": lambda path: path.startswith(f"{root}/b")}
    with contextlib.ExitStack() as hung:
        for call in ("scandir", "mkdir"):
            hung.enter_context(faults.intercept(call, lambda *_: never.wait(), **is_hung))
        for step in (2, 3):
            trainer.save_locally(step, step)
        assert not trainer.run.local_save_due(4)
        trainer.save(5, 5)
    reporter.flush()


def test_a_hung_disk_is_an_alert_and_is_then_tried_less_often(root, one_rank):
    on_ranks(with_a_hung_disk, 2, root)
    assert [text[:31] for text in alerts(root)] == [f"Local checkpoint failed: Step {n}" for n in (2, 3)]
    assert Trainer(root / "run").resume() == 5
