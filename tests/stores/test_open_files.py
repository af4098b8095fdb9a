"""Whose file a path names, and what a forked child keeps open."""

import ast
import os

import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatron_plugin import FastReader, FastWriter
from megatron_plugin.stores import files
from tests.support import faults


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


def open_in_a_child(directory):
    """The files under `directory` that a process which is forked now has open."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            paths = [os.path.realpath(f"/proc/self/fd/{name}") for name in os.listdir("/proc/self/fd")]
            os.write(writing, repr([path for path in paths if str(directory) in path]).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as answer:
        found = ast.literal_eval(answer.read())
    os.waitpid(child, 0)
    return found


@pytest.mark.parametrize("call", ["open", "pwrite", "preadv", "close"])
def test_a_child_that_is_forked_during_a_save_or_a_load_holds_no_data_file(tmp_path, call):
    state, held = {"w": torch.randn(1000)}, []

    def fork_around(real, *arguments, **keywords):
        if os.getpid() != parent:
            return real(*arguments, **keywords)
        held.extend(open_in_a_child(tmp_path))
        result = real(*arguments, **keywords)
        held.extend(open_in_a_child(tmp_path))
        return result

    parent, loaded = os.getpid(), {"w": torch.zeros(1000)}
    with faults.intercept(call, fork_around) as hits:
        dcp.save(state, storage_writer=FastWriter(tmp_path), no_dist=True)
        dcp.load(loaded, storage_reader=FastReader(tmp_path), no_dist=True)
    assert hits and not [path for path in held if ".distcp" in path]
    assert loaded["w"].equal(state["w"])
