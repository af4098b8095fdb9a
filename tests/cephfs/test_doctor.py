"""`doctor PATH` on a real CephFS. Run by `make test-cephfs`."""

import os
from pathlib import Path

import pytest

from examples.measure.servers import cephfs
from tests.support.doctor import checks, report

pytestmark = pytest.mark.training


def test_cephfs_keeps_every_guarantee_and_does_not_say_how_much_room_it_has(tmp_path: Path) -> None:
    with cephfs(tmp_path / "ceph", [mount := tmp_path / "mount"]):
        found = report(mount / "new/run")
        assert not os.listdir(mount)
    storage = found["storage"]
    assert (storage["filesystem"], storage["backend"]) == ("fuse.ceph-fuse", "buffered")
    assert checks(found, False) == {"room"} and storage["free_bytes"] is None
    assert checks(found, True) >= {"rename", "directory rename", "symlinks", "locks", "save and load"}
