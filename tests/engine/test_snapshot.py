"""One snapshot, read by several stores."""

import errno
import threading
import time

import pytest
import torch

from megatron_plugin import FastCkptConfig
from megatron_plugin.engine.resources import IoResources
from megatron_plugin.engine.snapshot import FullSnapshot, streaming_snapshot
from megatron_plugin.engine.write_job import WriteJob
from megatron_plugin.format.container import tensor_frame
from megatron_plugin.stores.posix import PosixStore
from tests.support import faults


@pytest.mark.parametrize("kind", ["streaming", "full"])
def test_each_reader_gets_the_same_bytes_and_one_failing_stops_no_other(tmp_path, kind):
    resources = IoResources(FastCkptConfig(block_size="64KiB", staging_limit="192KiB"))
    tensor, store = torch.arange(500_000), PosixStore(tmp_path)
    target = resources.target(store)
    layout = resources.lay_out([tensor_frame(tensor.dtype, (500_000,))], target)
    snapshot = (
        FullSnapshot(resources, layout, [tensor], target)
        if kind == "full"
        else streaming_snapshot(resources, layout, [tensor], target)
    )
    jobs = {name: WriteJob(resources, snapshot, store, target, [name]) for name in ("a", "full-disk", "b")}
    with faults.failing("pwrite", errno.ENOSPC, where=lambda path: path.endswith("full-disk")):
        jobs["a"].run()
        jobs["b"].run()
    assert jobs["full-disk"].error.errno == errno.ENOSPC
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert torch.equal(torch.load(tmp_path / "a"), tensor)


@pytest.mark.parametrize("storage", ["fast", "stuck"])
def test_unprepared_memory_is_spared_where_writes_keep_up_but_no_write_is_waited_for(tmp_path, storage):
    resources, tensor = IoResources(FastCkptConfig(backend="direct")), torch.arange(10 << 20)
    target, gate, filled = resources.target(store := PosixStore(tmp_path)), threading.Event(), []
    layout = resources.lay_out([tensor_frame(tensor.dtype, tuple(tensor.shape))], target)
    snapshot = FullSnapshot(resources, layout, [tensor], target)
    job, fill = WriteJob(resources, snapshot, store, target, ["data.distcp"]), snapshot._fill

    def fill_and_let_it_be_written(block, slot):
        filled.append(slot)
        fill(block, slot)
        while storage == "fast" and slot.lock.locked():
            time.sleep(0.001)

    snapshot._fill = fill_and_let_it_be_written
    with faults.before_writes(lambda: storage == "fast" or gate.wait(60)):
        snapshot.advance(60)
        assert snapshot.tensors_are_free
        tensor.zero_()
        gate.set()
        job.run()
    assert len(set(filled)) == (1 if storage == "fast" else len(layout.blocks))
    assert torch.equal(torch.load(tmp_path / "data.distcp"), torch.arange(10 << 20))
    while any(slot.is_fresh for slot in resources.pool.first(len(layout.blocks))):  # for the next save
        time.sleep(0.01)
