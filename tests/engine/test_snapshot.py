"""One snapshot, read by several stores."""

import errno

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
