"""Where a save lands when paths, other jobs and filesystems are not what they seem."""

import builtins
import contextlib
import errno
import importlib
import io
import itertools
import logging
import os
import threading

import megatron.core
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing

from megatron_plugin import (
    FastCkptConfig,
    FastCkptError,
    FastLoadStrategy,
    FastWriter,
    async_save_and_time,
    save_and_time,
)
from megatron_plugin.errors import SaveError
from megatron_plugin.mcore import compat
from tests.support import faults
from tests.support.ranks import on_ranks
from tests.support.sharded import load_like, model, small_blocks, split
from tests.support.tensors import assert_same_bits, blank_like

pytestmark = pytest.mark.usefixtures("one_rank")
WAYS = ["save_and_time", "async_save_and_time", "strategy", "FastWriter"]


def save(way, version, path, **settings):
    strategy, state = small_blocks(**settings), {**split(model(version)), "version": version}
    if way == "save_and_time":
        save_and_time(state, path, step=version, strategy=strategy)
    elif way == "async_save_and_time":
        async_save_and_time(state, path, step=version, strategy=strategy).wait()
    elif way == "strategy":
        os.makedirs(path, exist_ok=True)
        dist_checkpointing.save(state, str(path), strategy)
    else:
        try:
            dcp.save(model(version), storage_writer=FastWriter(path, FastCkptConfig(**settings)))
        except dcp.CheckpointException as failure:
            raise next(iter(failure.failures.values()))[0] from None


def assert_holds(path, version):
    dcp.load(loaded := blank_like(model(version)), checkpoint_id=path)
    assert_same_bits(loaded, model(version))


@pytest.mark.parametrize("way", WAYS)
def test_dot_dot_after_a_symlink_leads_where_the_kernel_goes(tmp_path, way):
    (tmp_path / "scratch/logs").mkdir(parents=True)
    (tmp_path / "logs").symlink_to(tmp_path / "scratch/logs")
    save(way, 1, tmp_path / "ckpt")
    save(way, 2, f"{tmp_path}/logs/../ckpt")
    assert_holds(tmp_path / "ckpt", 1)
    assert_holds(tmp_path / "scratch/ckpt", 2)


def second_job(rank, way, path):
    save(way, 2, path)


@pytest.mark.parametrize("way", WAYS)
def test_a_save_that_another_job_overtook_fails_and_spares_that_jobs(tmp_path, way):
    strategy = small_blocks()
    pending = async_save_and_time(split(model(1)), tmp_path / "d", step=1, strategy=strategy)
    while not [name for name in os.listdir(tmp_path / "d") if name.startswith(".metadata.")]:
        pass
    on_ranks(second_job, 1, way, tmp_path / "d")
    with pytest.raises(SaveError, match="another job saves to the same directory"):
        pending.wait()
    assert_holds(tmp_path / "d", 2)


def race(rank, path):
    dist.barrier()
    dist.destroy_process_group()  # each rank goes on as a job of its own
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    saved = []
    for version in range(100 * rank + 1, 100 * rank + 41):
        with contextlib.suppress(SaveError):
            save("save_and_time", version, path)
            saved.append(version)
    return saved


def test_two_jobs_that_race_for_a_directory_leave_one_whole_checkpoint(tmp_path):
    saved = on_ranks(race, 2, tmp_path / "d")
    version = dist_checkpointing.load_common_state_dict(str(tmp_path / "d"))["version"]
    assert version in [versions[-1] for versions in saved if versions]
    assert_holds(tmp_path / "d", version)


def on_own_disks(rank, way, root):
    os.chdir(root / str(rank))
    with pytest.raises(SaveError, match="must be the same shared storage on every rank"):
        save(way, 1, "ckpt", timeout=1)


@pytest.mark.parametrize("way", WAYS)
def test_a_path_that_is_another_disk_on_each_rank_is_never_committed(tmp_path, way):
    for rank in "01":
        (tmp_path / rank).mkdir()
    on_ranks(on_own_disks, 2, way, tmp_path)
    assert not list(tmp_path.rglob(".metadata"))


def with_a_stale_listing(rank, path):
    looks = itertools.count()

    def lagging(real, target):
        return [name for name in real(target) if next(looks) > 20 or not name.startswith("__1_")]

    with faults.intercept("listdir", lagging, where=lambda listed: listed == str(path)) as hits:
        save("save_and_time", 1, path)
    return len(hits)


def test_a_shared_filesystem_may_lag(tmp_path):
    assert on_ranks(with_a_stale_listing, 2, tmp_path / "d")[0] > 2
    assert_holds(tmp_path / "d", 1)


def destroy_then_wait(rank, path):
    pending = async_save_and_time(split(model(1)), path, step=1, strategy=small_blocks())
    dist.destroy_process_group()
    if rank == 0:
        with pytest.raises(SaveError, match="process group was destroyed"):
            pending.wait()


def test_one_rank_does_not_commit_alone_once_the_group_is_gone(tmp_path):
    on_ranks(destroy_then_wait, 2, tmp_path / "d")
    assert not (tmp_path / "d/.metadata").exists()


def under_another_version_number(rank, path):
    megatron.core.__version__ = "0.21.0" if compat.VERSION < (0, 19) else "0.18.0"
    importlib.reload(compat)
    save("save_and_time", 1, path)


def test_megatrons_features_decide_the_layout_and_not_its_version_number(tmp_path):
    on_ranks(under_another_version_number, 1, tmp_path / "d")
    assert dist_checkpointing.load_common_state_dict(str(tmp_path / "d"))["version"] == 1
    assert_same_bits(load_like(model(1), tmp_path / "d"), model(1))


@pytest.mark.parametrize("call", ["mkdir", "open", "listdir"])
@pytest.mark.parametrize("way", ["save_and_time", "async_save_and_time", "FastWriter"])
def test_the_timeout_fires_wherever_storage_hangs(tmp_path, way, call):
    answered = threading.Event()

    def hang(real, *arguments, **keywords):
        answered.wait(8)
        answered.set()
        return real(*arguments, **keywords)

    with faults.intercept(call, hang, where=lambda path: path.startswith(f"{tmp_path}/d")):
        with pytest.raises(FastCkptError, match="timeout"):
            save(way, 1, tmp_path / "d", timeout=0.3)
        assert not answered.is_set()
        answered.set()


@pytest.fixture
def fuse(tmp_path, monkeypatch):
    """Like rclone's mount, which answers what it lacks with EIO."""
    real = builtins.open

    def with_mount(path, *arguments, **keywords):
        if path != "/proc/self/mounts":
            return real(path, *arguments, **keywords)
        return io.StringIO(f"remote: {tmp_path} fuse.rclone rw 0 0\n")

    monkeypatch.setattr(builtins, "open", with_mount)
    with faults.failing("symlink", errno.EIO, where=bool):
        yield tmp_path


def files_in(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def with_companion(version, path):
    writer = FastWriter(path)
    writer.companions["meta.pt"] = bytes([version])
    dcp.save(model(version), storage_writer=writer)


def test_a_checkpoint_is_replaced_on_a_mount_without_symlinks(fuse):
    for version in (1, 2):
        with_companion(version, fuse / "d")
    assert_holds(fuse / "d", 2)
    assert files_in(fuse / "d").keys() == {".metadata", "meta.pt", *faults.data_files(fuse / "d")}
    assert files_in(fuse / "d")["meta.pt"] == b"\x02" and len(faults.data_files(fuse / "d")) == 1


def test_a_replacement_that_fails_there_leaves_the_old_checkpoint_and_nothing_else(fuse):
    with_companion(1, fuse / "d")
    before = files_in(fuse / "d")
    metadata = {"where": lambda path: os.path.basename(path).startswith(".metadata")}
    with faults.failing("replace", errno.EIO, **metadata), pytest.raises(dcp.CheckpointException):
        with_companion(2, fuse / "d")
    assert files_in(fuse / "d") == before


def test_control_codes_in_names_are_shown_and_not_obeyed(tmp_path, capsys):
    hostile = "\x1b[2Jclear"
    with faults.failing("pwrite", errno.EIO), pytest.raises(SaveError) as failed:
        save("save_and_time", 1, tmp_path / hostile)
    save("save_and_time", 1, tmp_path / "d")
    with pytest.raises(Exception, match="clear") as missing:
        load_like({hostile: torch.ones(1)}, tmp_path / "d", FastLoadStrategy())
    for shown in (str(failed.value), str(missing.value), capsys.readouterr().err):
        assert "\x1b" not in shown and "\\x1b[2Jclear" in shown


def refused_o_direct(rank, path, log):
    logging.getLogger("megatron_plugin").addHandler(logging.FileHandler(log))
    with faults.failing("pwrite", errno.EINVAL, where=lambda written: "probe" in written):
        save("save_and_time", 1, path, backend="direct")


def test_a_warning_that_holds_on_every_rank_is_one_line_per_job(tmp_path):
    on_ranks(refused_o_direct, 3, tmp_path / "d", tmp_path / "log")
    assert (tmp_path / "log").read_text().count("refuses O_DIRECT") == 1
