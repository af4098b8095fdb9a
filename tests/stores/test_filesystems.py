"""Filesystems that write less than asked, or refuse things."""

import concurrent.futures
import errno
import fcntl
import itertools
import json
import os
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatron_plugin import FastCkptConfig, FastReader, FastWriter
from megatron_plugin.errors import SaveError
from megatron_plugin.format.layout import PAGE
from megatron_plugin.stores import filesystems, libc, store_at
from megatron_plugin.stores.lock import LOCK_FILE
from megatron_plugin.timing.reporter import reporter
from tests.support import faults
from tests.support.mountpoint import imitate_mountpoint
from tests.support.tensors import assert_same_bits, blank_like
from tests.support.trainer import Trainer

STATE = {f"t{index}": torch.randn(50_000) for index in range(6)}


def save_and_check(directory, **settings):
    for _ in range(2):  # a notice is given once, and the second save replaces the first
        dcp.save(STATE, storage_writer=FastWriter(directory, FastCkptConfig(block_size="64KiB", **settings)))
    targets = blank_like(STATE)
    dcp.load(targets, checkpoint_id=directory)
    assert_same_bits(targets, STATE)
    assert set(os.listdir(directory)) == {".metadata", *faults.data_files(directory)}


def is_direct(fd):
    return bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT)


def notices(caplog):
    return [record.message for record in caplog.records if record.name == "megatron_plugin"]


@pytest.mark.parametrize("backend", ["direct", "buffered"])
def test_each_backend_writes_as_its_name_says(tmp_path, backend):
    modes = set()
    with faults.intercept("pwrite", lambda real, fd, *rest: (modes.add(is_direct(fd)), real(fd, *rest))[1]):
        save_and_check(tmp_path, backend=backend)
    assert modes == {backend == "direct"}


@pytest.mark.parametrize(
    ("filesystem", "expected"),
    [
        ("xfs", "direct"),
        ("lustre", "direct"),
        ("tmpfs", "buffered"),
        ("fuse.gcsfuse", "buffered"),
        ("new", "buffered"),
    ],
)
def test_the_automatic_backend_follows_the_filesystem(tmp_path, monkeypatch, filesystem, expected):
    monkeypatch.setattr(filesystems, "filesystem_of", lambda _: filesystem)
    assert filesystems.choose(str(tmp_path), "auto").backend == expected


def test_the_filesystem_is_read_from_the_longest_mount_point():
    assert filesystems.filesystem_of("/proc/self") == "proc"


@pytest.mark.parametrize("backend", ["direct", "buffered"])
@pytest.mark.parametrize("most", [100, PAGE + 100])
def test_short_and_interrupted_writes(tmp_path, backend, most):
    calls = itertools.count()

    def stingy(real, fd, content, offset):
        if next(calls) % 5 == 0:
            raise InterruptedError
        if is_direct(fd):  # the device takes whole pages, and reports less
            return min(most, real(fd, content[: 2 * PAGE], offset))
        return real(fd, content[: most * 7], offset)

    with faults.intercept("pwrite", stingy) as hits:
        save_and_check(tmp_path, backend=backend)
    assert len(hits) > 100


def test_a_shard_over_4_gib(tmp_path):
    row = torch.arange(1 << 20, dtype=torch.int32)
    dcp.save(
        {"huge": row.expand(1025, -1), "after": row},
        storage_writer=FastWriter(tmp_path / "c", FastCkptConfig(files_per_rank=1)),
    )
    try:
        targets = {"huge": torch.empty(1025, 1 << 20, dtype=torch.int32), "after": torch.empty_like(row)}
        for reader in (dcp.FileSystemReader, FastReader):
            targets["huge"].zero_()
            dcp.load(targets, storage_reader=reader(tmp_path / "c"))
            assert all(found.equal(row) for found in (*targets["huge"], targets["after"]))
    finally:
        for name in os.listdir(tmp_path / "c"):
            os.unlink(tmp_path / "c" / name)


def test_no_o_direct(tmp_path, caplog):
    def refuse(real, path, flags, *rest):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(path, flags, *rest)

    with faults.intercept("open", refuse, where=lambda path: True):
        save_and_check(tmp_path, backend="direct")
    (notice,) = notices(caplog)
    assert "refuses O_DIRECT" in notice and "buffered" in notice


def test_o_direct_passes_the_probe_and_fails_later(tmp_path, caplog):
    def refuse(real, fd, *rest):
        if is_direct(fd):
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(fd, *rest)

    with faults.intercept("pwrite", refuse):
        save_and_check(tmp_path, backend="direct")
    (notice,) = notices(caplog)
    assert "page cache" in notice


def test_no_writes_out_of_order(tmp_path, caplog):
    def append_only(real, fd, content, offset):
        if offset != os.fstat(fd).st_size:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return real(fd, content, offset)

    with faults.intercept("pwrite", append_only, where=lambda path: True):
        save_and_check(tmp_path, backend="direct", writers=8, files_per_rank=2)
    (notice,) = notices(caplog)
    assert "unordered writes" in notice


def test_no_fallocate(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(libc, "fallocate", lambda *_: errno.EOPNOTSUPP)
    save_and_check(tmp_path, backend="direct")
    (notice,) = notices(caplog)
    assert "fallocate" in notice


def test_no_directory_fsync(tmp_path, caplog):
    with faults.failing("fsync", errno.EINVAL, where=os.path.isdir):
        save_and_check(tmp_path)
    (notice,) = notices(caplog)
    assert "directory fsync" in notice


def test_no_rename(tmp_path, caplog):
    with faults.failing("replace", errno.ENOSYS, where=lambda path: True):
        save_and_check(tmp_path)
    (notice,) = notices(caplog)
    assert "not atomic" in notice


def test_a_run_saves_resumes_and_logs_on_mountpoint(tmp_path, one_rank, caplog):
    run = tmp_path / "run"
    with imitate_mountpoint(tmp_path):
        trainer = Trainer(str(run), keep=2, log_file=str(run / "log"))
        for version, step in enumerate((1, 2, 3, 3)):
            trainer.save(step, version)
        reporter.flush()
        assert Trainer(str(run)).resume() == 3
    lineage = json.loads((run / "fast_ckpt_lineage.json").read_text())
    assert lineage["checkpoints"][lineage["head"]]["parent"] == "iter_0000002"
    assert [json.loads(line)["step"] for line in (run / "log").read_text().splitlines()] == [1, 2, 3, 3]
    assert not (run / "iter_0000001").exists() and not list(run.rglob(LOCK_FILE))
    assert "two jobs must not save there" in caplog.text


def test_on_mountpoint_a_killed_jobs_lock_is_taken_and_a_held_one_awaited(tmp_path):
    (tmp_path / LOCK_FILE).touch()
    holders = []

    def hold(number):
        with store_at(tmp_path, 60).locked():
            holders.append(number)
            time.sleep(0.1)
            holders.append(number)

    with imitate_mountpoint(tmp_path), concurrent.futures.ThreadPoolExecutor(2) as threads:
        list(threads.map(hold, (1, 2)))
    assert holders in ([1, 1, 2, 2], [2, 2, 1, 1])


def test_a_mountpoint_that_deletes_nothing_is_refused_before_the_first_save(tmp_path, one_rank):
    with imitate_mountpoint(tmp_path, allow_delete=False), pytest.raises(SaveError, match="s3://"):
        Trainer(str(tmp_path)).save(1, 1)
    assert not list(tmp_path.rglob("*.distcp"))
