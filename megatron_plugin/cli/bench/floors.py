"""What the CPUs allow at best: the copy, the CRC and the I/O of a verified save or load, and nothing else.

The state is one stream of bytes, with one CRC per block. It has no frames, plan, metadata or commit, and
every view is made before the clock starts.
"""

import functools
import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from zlib_ng.zlib_ng import crc32

from ...engine.budget import Threads
from ...engine.workers import Workers
from ...errors import FastCkptError
from ...format.layout import round_up
from ...stores import files
from . import limits
from .apis import Action
from .contender import Contender, State, rank_file

NAME = "CPU floor"
_TUNINGS = ((8, 4 << 20), (8, 2 << 20), (4, 1 << 20))  # threads and block size; the fastest counts


class _Block(NamedTuple):
    offset: int
    memory: memoryview  # whole pages
    in_memory: list[torch.Tensor]
    in_state: list[torch.Tensor]


class BareLoop:
    """Each thread has one block of memory, and takes every so many blocks of the stream."""

    def __init__(self, state: State, threads: int, size: int) -> None:
        self.name = f"{NAME}, {threads} x {size >> 20} MiB"
        self._workers, memories = Workers(Threads(threads, 1)), limits.warm_blocks(threads, size)
        self._blocks, self._threads, self.crcs = list[_Block](), threads, dict[int, int]()
        for number, pieces in enumerate(_cut(state, size)):
            memory, lengths = memories[number % threads], list(map(len, pieces))
            views = torch.frombuffer(memory, dtype=torch.uint8)[: sum(lengths)].split(lengths)
            self._blocks.append(_Block(number * size, memory[: round_up(sum(lengths))], list(views), pieces))

    def save(self, directory: str) -> Action:
        direct = limits.is_direct(directory)

        def write(file: files.NewFile | None, thread: int) -> None:
            own, offset = file or files.NewFile(rank_file(directory, f".{thread}.raw")), 0
            for block in self._share(thread):
                torch._foreach_copy_(block.in_memory, block.in_state)
                self.crcs[block.offset] = crc32(block.memory)
                own.write(block.memory, block.offset if file else offset)
                offset += len(block.memory)
            if not file:
                own.finish()

        def action() -> None:
            # Buffered writes to one file wait for each other, so there each thread has its own.
            nbytes = self._blocks[-1].offset + len(self._blocks[-1].memory)
            file = (
                files.NewFile(rank_file(directory, ".raw"), direct=True, reserve=nbytes) if direct else None
            )
            self._on_each_thread(functools.partial(write, file))
            if file:
                file.finish()
            files.sync_directory(directory)

        return action

    def load(self, path: str, crcs: list[int]) -> Action:
        """From a file that holds the whole stream, into the state."""
        flags = os.O_RDONLY | (os.O_DIRECT if limits.is_direct(os.path.dirname(path)) else 0)

        def read(thread: int) -> None:
            fd = os.open(path, flags)
            try:
                for block, crc in zip(self._share(thread), crcs[thread :: self._threads], strict=True):
                    count = os.preadv(fd, [block.memory], block.offset)
                    if crc32(block.memory[:count]) != crc:
                        raise FastCkptError(f"{path} does not hold the bytes that were written to it")
                    torch._foreach_copy_(block.in_state, block.in_memory)
            finally:
                os.close(fd)

        return lambda: self._on_each_thread(read)

    def _share(self, thread: int) -> list[_Block]:
        return self._blocks[thread :: self._threads]

    def _on_each_thread(self, task: Callable[[int], None]) -> None:
        for running in [self._workers.submit(task, thread) for thread in range(self._threads)]:
            running.result()


def _cut(state: State, size: int) -> Iterator[list[torch.Tensor]]:
    pieces, room = list[torch.Tensor](), size
    for tensor in state.values():
        rest = tensor.view(-1).view(torch.uint8)
        while len(rest):
            piece, rest = rest[:room], rest[room:]
            pieces.append(piece)
            if not (room := room - len(piece)):
                yield pieces
                pieces, room = [], size
    if pieces:
        yield pieces


def _tunings(state: State) -> tuple[tuple[int, int], ...]:
    """A GPU's copy is not the CPUs' work."""
    return _TUNINGS if all(tensor.is_cpu for tensor in state.values()) else ()


def saves(state: State) -> Iterator[Contender]:
    for tuning in _tunings(state):
        loop = BareLoop(state, *tuning)
        yield Contender("save", loop.name, loop.save)


def loads(state: State, targets: State, directory: str) -> Iterator[Contender]:
    def ready(loop: BareLoop, crcs: list[int], _: str) -> Action:
        torch._foreach_zero_(list(targets.values()))
        limits.set_file_cache(path, warm=False)
        return loop.load(path, crcs)

    if not _tunings(state):
        return
    file, offset = files.NewFile(path := rank_file(directory, ".raw")), 0
    for block in map(_joined, _cut(state, _TUNINGS[0][1])):
        file.write(block, offset)
        offset += len(block)
    file.finish()
    for threads, size in _TUNINGS:
        loop, crcs = BareLoop(targets, threads, size), [crc32(_joined(block)) for block in _cut(state, size)]
        yield Contender("cold load", loop.name, functools.partial(ready, loop, crcs), lambda _: targets)


def _joined(pieces: list[torch.Tensor]) -> memoryview:
    content = bytearray(sum(map(len, pieces)))
    torch.cat(pieces, out=torch.frombuffer(content, dtype=torch.uint8))
    return memoryview(content)
