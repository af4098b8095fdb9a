"""What a killed single-file save leaves goes with a later save. A live job's file stays."""

import contextlib
import errno
import fcntl
import os
import signal
import time
from unittest import mock

import pytest
import torch

from tests.support import faults
from tests.support.checkpoints import save_file


def save(path):
    save_file({"w": torch.ones(1000)}, path)


@contextlib.contextmanager
def stopped_before_its_rename(path):
    """Another process's save. Leaving the block kills it."""
    if not (child := os.fork()):
        try:
            with faults.intercept("replace", lambda *_: signal.raise_signal(signal.SIGSTOP), where=bool):
                save(path)
        finally:
            os._exit(1)
    assert os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1])
    try:
        yield
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def age(paths):
    for path in paths:
        os.utime(path, (time.time() - 7200,) * 2)


def test_a_killed_saves_file_goes_and_a_live_ones_stays(tmp_path):
    with stopped_before_its_rename(tmp_path / "step=1.ckpt"):
        hidden = set(tmp_path.glob(".*"))
        assert max(path.stat().st_size for path in hidden) > 4000
        age(hidden)
        save(tmp_path / "step=2.ckpt")
        assert set(tmp_path.glob(".*")) == hidden
    save(tmp_path / "step=3.ckpt")
    assert sorted(os.listdir(tmp_path)) == ["step=2.ckpt", "step=3.ckpt"]


@pytest.mark.parametrize("why", ["another node", "no locks"])
def test_where_a_lock_proves_nothing_the_file_goes_after_a_long_silence(tmp_path, why):
    real = fcntl.fcntl

    def without_locks(fd, command, *arguments):
        if command in (fcntl.F_OFD_SETLK, fcntl.F_OFD_SETLKW):
            raise OSError(errno.ENOLCK, "no locks")
        return real(fd, command, *arguments)

    with mock.patch.object(fcntl, "fcntl", without_locks if why == "no locks" else real):
        with stopped_before_its_rename(tmp_path / "last.ckpt"):
            pass
        for claim in tmp_path.glob(".*.claim-*") if why == "another node" else ():
            claim.rename(f"{str(claim).rpartition('.claim-')[0]}.claim-elsewhere.fast-ckpt-tmp")
        hidden = set(tmp_path.glob(".*"))
        save(tmp_path / "last.ckpt")
        assert hidden and set(tmp_path.glob(".*")) == hidden
        age(hidden)
        save(tmp_path / "last.ckpt")
    assert os.listdir(tmp_path) == ["last.ckpt"]
