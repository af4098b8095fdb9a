"""A load keeps a slow store busy, and holds few files open."""

import itertools
import random
import sys
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp

from megatron_plugin import FastCkptConfig, FastWriter
from megatron_plugin.engine import overlaps
from megatron_plugin.engine.read_job import ReadJob
from megatron_plugin.engine.reader import Request
from megatron_plugin.engine.resources import IoResources
from megatron_plugin.errors import DamagedCheckpointError
from megatron_plugin.stores.posix import PosixStore
from megatron_plugin.util.threads import in_thread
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


def test_another_thread_loads_after_an_interrupt_at_any_line_that_takes_a_lock(tmp_path):
    state, requests = saved(tmp_path, SMALL, files=1)
    resources = IoResources(FastCkptConfig(writers=2, block_size=64 << 10, timeout=20))

    def load():
        ReadJob(resources, PosixStore(tmp_path)).run(requests[:2])

    def interrupt(frame, event, _):
        names = ("_OneAtATime.run", "_Ring.", "ReadJob._drain", "ReadJob._read")
        if not frame.f_code.co_qualname.startswith(names):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return interrupt

    line = 0
    while True:
        lines, tracer = itertools.count(), sys.gettrace()
        sys.settrace(interrupt)
        try:
            load()
            break
        except KeyboardInterrupt:
            line += 1
        finally:
            sys.settrace(tracer)
        assert torch.is_grad_enabled()
        in_thread(load).result(60)
    assert line > 20 and requests[0].targets[0][0].equal(state[requests[0].key])


def test_views_that_share_an_element_are_always_found_and_given_turns():
    choose, memory = random.Random(0), torch.arange(240)

    def view():
        shaped = memory.view(choose.choice([(240,), (12, 20), (20, 12), (4, 5, 12)]))
        starts = [choose.randrange(size) for size in shaped.shape]
        cuts = [slice(start, start + choose.randint(1, 6), choose.randint(1, 2)) for start in starts]
        return shaped[tuple(cuts)].transpose(0, choose.choice([0, -1]))

    for _ in range(500):
        views = [view() for _ in range(4)]
        groups, turns = overlaps.overlapping(views), list(overlaps.turns(views))
        for first, second in itertools.combinations(range(4), 2):
            if set(views[first].flatten().tolist()) & set(views[second].flatten().tolist()):
                assert any({first, second} <= set(group) for group in groups)
                assert turns[first] < turns[second]
