"""One of the processes that write at once. It saves through the engine, as a training rank does."""

import contextlib
import functools
import random
import signal
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

import torch

from ...config import FastCkptConfig
from ...engine.resources import IoResources
from ...engine.write_job import write_now
from ...errors import describe
from ...format.container import tensor_frame
from ...stores import Store, bucket_at
from ...stores.posix import PosixStore

SHARD_BYTES = 4 << 20
_DISTINCT_SHARDS = 16


def serve(commands: Connection, parents_ends: Sequence[Connection], directory: str, rank: int) -> None:
    """Each trial is three steps, which all ranks take together. Replies with a result or an error's text."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us, and then removes our files
    for end in parents_ends:  # so that its death closes the pipe
        end.close()
    torch.set_num_threads(1)
    store = bucket_at(directory) or PosixStore(directory)
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            config, nbytes = commands.recv()
            try:
                write, names = _prepare(config, nbytes, store, rank)
                commands.send(0.0)
                commands.recv()
                commands.send(write())
                commands.recv()
                del write
                for name in names:
                    store.remove(name)
                store.sync()  # or the next trial would pay for the deletion
                commands.send(0.0)
            except Exception as error:
                commands.send(describe(error))


@functools.cache
def _shard(number: int) -> torch.Tensor:
    """Random, because some filesystems compress."""
    return torch.frombuffer(bytearray(random.Random(number).randbytes(SHARD_BYTES)), dtype=torch.uint8)


def _prepare(
    config: FastCkptConfig, nbytes: int, store: Store, rank: int
) -> tuple[Callable[[], float], list[str]]:
    """Does what a job's later saves find done: the plan, the threads and the blocks' pages."""
    resources = IoResources(config)
    target = resources.target(store)
    sources = [_shard(number % _DISTINCT_SHARDS) for number in range(nbytes // SHARD_BYTES)]
    layout = resources.lay_out([tensor_frame(torch.uint8, (SHARD_BYTES,))] * len(sources), target)
    for slot in resources.ring(resources.workers(target.storage), len(layout.blocks), pinned=False):
        slot.touch()
    names = [f"{rank}_{file}" for file in range(len(layout.file_sizes))]

    def write() -> float:
        started = time.perf_counter()
        write_now(resources, layout, sources, store, target, names)
        return time.perf_counter() - started

    return write, names
