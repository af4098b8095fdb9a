"""Runs a test function on real gloo ranks, forked from a server that has the slow imports done."""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "torch.distributed.checkpoint",
        "megatron_plugin.mcore.timed",
        "pytest",
        "tests.support.frozen_heap",
    ]
)


def _rank_main(function, rank, size, store, arguments, pipe):
    os.setpgid(0, 0)  # stock's writer starts helpers, which must end with the rank
    torch.set_num_threads(1)
    store = dist.FileStore(store, size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=120))
    try:
        pipe.send((True, function(rank, *arguments)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
    pipe.recv()  # leaving early would break the other ranks' last collective


class Ranks:
    """`function(rank, *arguments)` on `size` ranks. Leaving the block ends them."""

    def __init__(self, function, size, *arguments):
        self._directory = tempfile.TemporaryDirectory()
        self.processes, self._pipes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            store = os.path.join(self._directory.name, "store")
            process = _context.Process(
                target=_rank_main, args=(function, rank, size, store, arguments, theirs)
            )
            process.start()
            theirs.close()
            self.processes.append(process)
            self._pipes.append(ours)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for process in self.processes:
            process.join()
        self._directory.cleanup()

    def results(self, *, dying=(), seconds=240):
        results, waiting, deadline = [None] * len(self._pipes), list(self._pipes), time.monotonic() + seconds
        while waiting:
            ready = wait(waiting, deadline - time.monotonic())
            assert ready, f"ranks {[self._pipes.index(pipe) for pipe in waiting]} hang"
            for pipe in ready:
                rank = self._pipes.index(pipe)
                waiting.remove(pipe)
                try:
                    passed, results[rank] = pipe.recv()
                except (EOFError, ConnectionError):
                    passed, results[rank] = rank in dying, "it died"
                assert passed, f"rank {rank}:\n{results[rank]}"
        return results


def on_ranks(function, size, *arguments, dying=()):
    with Ranks(function, size, *arguments) as ranks:
        return ranks.results(dying=dying)
