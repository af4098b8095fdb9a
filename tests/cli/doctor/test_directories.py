"""`doctor PATH` on a real disk, and with refusals at the file layer."""

import errno
import fcntl
import os
import threading
from unittest import mock

import pytest

from tests.support import faults
from tests.support.doctor import checks, report, text
from tests.support.mountpoint import imitate_mountpoint


def anywhere(path):
    return True


@pytest.mark.parametrize("backend", ["auto", "stock"])
def test_a_local_disk_allows_everything_and_keeps_only_what_it_had(tmp_path, monkeypatch, backend):
    (tmp_path / "theirs").write_text("kept")
    monkeypatch.setenv("FAST_CKPT_BACKEND", backend)
    monkeypatch.setenv("FAST_CKPT_LOG_FILE", str(tmp_path / "log"))
    monkeypatch.setenv("FAST_CKPT_LOCAL_DIR", str(tmp_path / "local"))
    found = report(tmp_path)
    assert checks(found, True) >= {"permissions", "rename", "symlinks", "locks", "room", "save and load"}
    assert checks(found, False) <= {"O_DIRECT"}  # which some kernels' tmpfs lacks
    assert os.listdir(tmp_path) == ["theirs"]


def test_a_path_that_does_not_exist_is_never_made(tmp_path):
    with faults.intercept("mkdir", lambda real, *arguments: real(*arguments), where=anywhere) as made:
        assert f"does not exist yet, so it was tried in {tmp_path}\n" in text(tmp_path / "new/run")
    assert made and str(tmp_path / "new") not in made and not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("file", "ENOTDIR"), ("file/run", "ENOTDIR"), ("link", "ENOENT"), ("n" * 300, "TOOLONG")],
)
def test_a_path_that_can_be_no_directory_fails(tmp_path, name, cause):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("unmounted")
    assert cause in report(tmp_path / name, status=1)["failures"][0]
    assert sorted(os.listdir(tmp_path)) == ["file", "link"]


def test_an_empty_path_is_refused():
    with pytest.raises(SystemExit, match="2"):
        text("")


def refusing_locks():
    real = fcntl.fcntl

    def refuse(fd, request, *arguments):
        if request == fcntl.F_OFD_SETLKW:
            raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))
        return real(fd, request, *arguments)

    return mock.patch.object(fcntl, "fcntl", refuse)


def refusing_direct_writes():
    def refuse(real, path, flags, *arguments, **keywords):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return real(path, flags, *arguments, **keywords)

    return faults.intercept("open", refuse, where=anywhere)


REFUSALS = {
    "O_DIRECT": refusing_direct_writes,
    "locks": refusing_locks,
    "symlinks": lambda: faults.failing("symlink", errno.EPERM, where=anywhere),
    "hard links": lambda: faults.failing("link", errno.EPERM, where=anywhere),
    "directory rename": lambda: faults.failing("rename", errno.ENOSYS, where=os.path.isdir),
    "directory fsync": lambda: faults.failing("fsync", errno.EINVAL, where=os.path.isdir),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_one_refusal_is_named_with_what_it_costs_and_a_save_still_works(tmp_path, name):
    with REFUSALS[name]():
        found = report(tmp_path)
    assert checks(found, False) - ({"O_DIRECT"} - {name}) == {name}
    assert found["storage"]["checks"][name]["lost"] and "save and load" in checks(found, True)
    assert not os.listdir(tmp_path)


def test_a_mounted_bucket_saves_with_few_guarantees(tmp_path):
    with imitate_mountpoint(tmp_path):
        found = report(tmp_path)
    assert checks(found, False) >= {"O_DIRECT", "rename", "directory rename", "symlinks", "locks"}
    assert found["storage"]["backend"] == "buffered" and not os.listdir(tmp_path)


def test_a_mount_that_deletes_nothing_fails(tmp_path):
    with imitate_mountpoint(tmp_path, allow_delete=False):
        assert "--allow-delete" in report(tmp_path, status=1)["failures"][0]


def test_a_quota_that_only_a_real_save_meets_fails(tmp_path):
    with faults.failing("pwrite", errno.EDQUOT):
        (failure,) = report(tmp_path, status=1)["failures"]
    assert failure.startswith("save and load") and "EDQUOT" in failure and not os.listdir(tmp_path)


def test_storage_that_changes_the_data_fails(tmp_path):
    def zeros(real, fd, content, offset):
        return real(fd, bytes(len(content)), offset)

    with refusing_direct_writes(), faults.intercept("pwrite", zeros):
        assert report(tmp_path, status=1)["failures"][0].startswith("save and load")


def test_storage_that_hangs_fails_in_time(tmp_path):
    ended = threading.Event()
    try:
        with faults.intercept("mkdir", lambda *_: ended.wait(), where=lambda path: str(tmp_path) in path):
            assert "no answer from storage" in report(tmp_path, "--timeout=1", status=1)["failures"][0]
    finally:
        ended.set()


def test_a_url_that_is_not_ours_is_not_called_fine_and_keeps_its_password():
    url = "ftp://me:hunter2@127.0.0.1:1/run"
    assert "hunter2" not in str(found := report(url, status=2)) + text(url, status=2)
    assert "left to the framework" in found["storage"]["unchecked"]


def test_paths_and_settings_stay_text(tmp_path, monkeypatch):
    monkeypatch.setenv("FAST_CKPT_LOG_FILE", "\x1b]0;title\x07[red]")
    shown = text(tmp_path / "a\x1b[2J\nb\udcff")
    assert "\x1b" not in shown and r"a\x1b[2J\nb\udcff" in shown and r"\x1b]0;title\x07[red]" in shown
