"""A load keeps a slow store busy, and holds few files open."""

import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatron_plugin import FastCkptConfig, FastWriter
from megatron_plugin.engine.read_job import ReadJob, Request
from megatron_plugin.engine.resources import IoResources
from megatron_plugin.errors import DamagedCheckpointError
from megatron_plugin.stores.posix import PosixStore
from tests.support.checkpoints import read_index

READERS, FILES = 4, 60
SMALL, LARGE = 100, 20_000  # elements: within a block, and several blocks


class WatchedStore(PosixStore):
    """The first calls of the step `together` return only once one is running on every reader."""

    def __init__(self, path, together=None):
        super().__init__(path)
        self.open_files, self.most_open = set(), 0
        self.steps = []
        self._together, self._barrier = together, threading.Barrier(READERS, timeout=60)
        self._turns = iter(range(READERS))

    def open(self, name, **options):
        self._meet("open")
        file = super().open(name, **options)
        self.open_files.add(name)
        self.most_open = max(self.most_open, len(self.open_files))
        close, archive, read_block = file.close, file.archive, file.read_block
        file.close = lambda: self.open_files.remove(name) or close()
        file.archive = lambda *args: self._meet("archive") or archive(*args)
        file.read_block = lambda *args: self._meet("read_block") or read_block(*args)
        return file

    def _meet(self, step):
        self.steps.append(step)
        if step == self._together and next(self._turns, None) is not None:
            self._barrier.wait()


def saved(directory, elements, files=FILES):
    """By default a tensor per file; large ones differ in size. Returns the state, and requests for it."""
    state = {f"t{n}": torch.full((elements + n * (elements == LARGE),), float(n + 1)) for n in range(FILES)}
    dcp.save(state, storage_writer=FastWriter(directory, FastCkptConfig(files_per_rank=files)))
    index = read_index(directory)
    assert len(index.file_ends) == files
    return state, [
        Request(key, entry.chunks[0,].extent, entry.shape, [(torch.zeros(entry.shape), None)])
        for key, entry in index.tensors.items()
    ]


def read(store, requests):
    ReadJob(IoResources(FastCkptConfig(writers=READERS, block_size=64 << 10)), store).run(requests)


@pytest.mark.parametrize(("step", "elements"), [("open", SMALL), ("read_block", SMALL), ("archive", LARGE)])
def test_several_files_are_worked_on_at_once(tmp_path, step, elements):
    state, requests = saved(tmp_path, elements)
    read(store := WatchedStore(tmp_path, together=step), requests)
    assert all(request.targets[0][0].equal(state[request.key]) for request in requests)
    assert not store.open_files
    assert store.most_open <= 3 * READERS + 2  # those ahead, those in the ring, and one at each end


@pytest.mark.parametrize("elements", [SMALL, LARGE])
@pytest.mark.parametrize("content", [None, b"", bytes(100_000)], ids=["missing", "empty", "zeros"])
def test_damage_leaves_no_file_open(tmp_path, elements, content):
    _, requests = saved(tmp_path, elements)
    path = tmp_path / requests[30].extent.file
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(DamagedCheckpointError, match=f"{requests[30].key} in {path}"):
        read(store := WatchedStore(tmp_path), requests)
    assert not store.open_files


def test_reading_starts_before_all_edges_are_parsed(tmp_path):
    state, requests = saved(tmp_path, LARGE, files=1)
    read(store := WatchedStore(tmp_path), requests)
    assert all(request.targets[0][0].equal(state[request.key]) for request in requests)
    assert store.steps.index("read_block") < FILES // 2 and store.steps.count("archive") == FILES
