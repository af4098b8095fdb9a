"""Keeps a copy of a directory as a kill would leave it, before each file operation of a real job."""

import hashlib
import os
import shutil
import sys
import threading
import time
from pathlib import Path

from tests.support.faults import path_of

_CHANGES = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link", "os.truncate", "shutil.rmtree"}
_LOG = "fast_ckpt_log.jsonl"


def listing(directory, *, hidden=True):
    """Each name with its size, or with its content if it is a tracker."""
    found = []
    for folder, folders, names in os.walk(directory):
        for name in {*folders, *names} - {_LOG}:
            path = Path(folder, name)
            relative = str(path.relative_to(directory))
            if hidden or "/." not in f"/{relative}":
                size = (
                    os.readlink(path)
                    if path.is_symlink()
                    else path.is_file() and (path.read_text() if "latest" in name else path.stat().st_size)
                )
                found.append((relative, size))
    return sorted(found, key=lambda entry: entry[0])


def copy_before_each_change(directory, copies):
    """Each different state goes to `copies`/TIME-HASH/checkpoints. Several ranks may do this at once."""
    copying, pwrite = threading.RLock(), os.pwrite
    busy = threading.local()

    def copy():
        if getattr(busy, "now", False):
            return
        with copying:
            busy.now = True
            try:
                while not _copy_if_new(directory, Path(copies)):
                    continue
            finally:
                busy.now = False

    def audit(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        is_relative = event in ("os.remove", "os.rmdir") and not os.path.isabs(arguments[0])  # by rmtree
        if (writes or event in _CHANGES) and (is_relative or directory in str(arguments[0])):
            copy()

    def copy_and_write(fd, content, offset):
        if directory in path_of(fd):
            copy()
        return pwrite(fd, content, offset)

    os.pwrite = copy_and_write
    sys.addaudithook(audit)


def _copy_if_new(directory, copies):
    """Return False if another rank or thread has changed something meanwhile."""
    home = None
    try:
        before = listing(directory)
        mark = hashlib.sha256(repr(before).encode()).hexdigest()[:12]
        if any(copies.glob(f"*-{mark}")):
            return True
        home = copies / f"{time.time_ns()}"
        shutil.copytree(directory, home / "checkpoints", symlinks=True, ignore=shutil.ignore_patterns(_LOG))
        if listing(directory) == before == listing(home / "checkpoints"):
            home.rename(f"{home}-{mark}")
            return True
    except OSError:
        pass
    if home:
        shutil.rmtree(home, ignore_errors=True)
    return False
