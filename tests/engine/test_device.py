"""The order of CUDA's steps, on the CPU, with a device whose copies land only when they are waited for."""

import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatron_plugin import FastCkptConfig, FastReader, FastWriter
from megatron_plugin.engine.device import Device
from megatron_plugin.engine.resources import IoResources, shared_resources
from megatron_plugin.engine.snapshot import FullSnapshot
from megatron_plugin.engine.write_job import WriteJob
from megatron_plugin.format.container import tensor_frame
from megatron_plugin.stores.posix import PosixStore
from tests.support.tensors import assert_same_bits, awkward_tensors, blank_like


class LateDevice(Device):
    def __init__(self, *, pins=True):
        self.calls, self.threads, self.pinned, self.in_flight, self._pins = [], set(), [], 0, pins

    def _note(self, call):
        self.calls.append(call)
        self.threads.add(threading.current_thread())

    def is_host(self, tensor):
        return False

    def synchronize(self):
        self._note("synchronize")

    def pin(self, address, nbytes):
        self._note("pin")
        self.pinned.append(span := range(address, address + nbytes + 1))
        return (lambda: self.pinned.remove(span)) if self._pins else None

    def copy(self, targets, sources):
        self._note("copy")
        self.in_flight += 1
        for target in filter(torch.numel, targets):
            assert any(
                target.data_ptr() in span and target.data_ptr() + target.nbytes in span
                for span in self.pinned
            )

        def land():
            self._note("wait")
            self.in_flight -= 1
            torch._foreach_copy_(targets, sources)

        return land


@pytest.mark.parametrize("pins", [True, False])
@pytest.mark.parametrize("limit", ["64KiB", "64MiB"])
def test_a_block_is_written_only_after_its_copies_have_landed(tmp_path, pins, limit):
    config, state = FastCkptConfig(block_size="64KiB", staging_limit=limit), awkward_tensors()
    device = shared_resources(config).device = LateDevice(pins=pins)
    dcp.save(state, storage_writer=FastWriter(tmp_path, config))
    targets = blank_like(state)
    dcp.load(targets, checkpoint_id=tmp_path)
    assert_same_bits(targets, state)
    assert device.calls.index("synchronize") < device.calls.index("copy")
    assert device.threads == {threading.current_thread()}


@pytest.mark.parametrize("limit", ["128KiB", "64MiB"])
def test_a_snapshot_is_staged_only_when_every_copy_has_landed(tmp_path, limit):
    resources = IoResources(FastCkptConfig(block_size="64KiB", staging_limit=limit))
    device = resources.device = LateDevice()
    tensor, target = torch.ones(200_000), resources.target(store := PosixStore(tmp_path))
    layout = resources.lay_out([tensor_frame(tensor.dtype, (200_000,))], target)
    snapshot = FullSnapshot(resources, layout, [tensor], target)
    job = WriteJob(resources, snapshot, store, target, ["data"])
    snapshot.advance(60)
    assert snapshot.tensors_are_free and device.in_flight == 0
    tensor.zero_()
    job.run()
    assert torch.load(tmp_path / "data").eq(1).all()


def test_released_memory_is_unpinned():
    resources = IoResources(FastCkptConfig())
    device = resources.device = LateDevice()
    resources.reserve(8 << 20, pinned=True)
    assert device.pinned
    resources.release()
    assert not device.pinned


def test_a_load_copies_to_the_device_on_the_calling_thread(tmp_path, monkeypatch):
    config, state, threads = FastCkptConfig(block_size="64KiB"), awkward_tensors(), set()
    dcp.save(state, storage_writer=FastWriter(tmp_path, config))
    shared_resources(config).device = LateDevice()
    copy = torch._foreach_copy_
    monkeypatch.setattr(
        torch, "_foreach_copy_", lambda *pair: (threads.add(threading.current_thread()), copy(*pair))
    )
    targets = blank_like(state)
    dcp.load(targets, storage_reader=FastReader(tmp_path, config))
    assert_same_bits(targets, state)
    assert threads == {threading.current_thread()}
