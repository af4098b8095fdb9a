"""Whose file a path names, and what a forked child keeps open."""

import os

import pytest

from megatron_plugin.stores import files


@pytest.mark.parametrize("end", [None, "finish", "abandon"])
def test_a_new_file_knows_whether_its_path_still_names_it(tmp_path, end):
    path = tmp_path / "data"
    file = files.NewFile(str(path))
    file.write(b"ours", 0)
    if end:
        getattr(file, end)()
    assert file.is_at_its_path()

    path.unlink()
    assert not file.is_at_its_path()

    path.write_bytes(b"them")  # Many filesystems give it the inode number that has just come free.
    os.utime(path, ns=(1, 1))
    assert not file.is_at_its_path()
    file.abandon()
