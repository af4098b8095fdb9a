"""What the machine allows at best: raw writes, raw reads, and one copy."""

import contextlib
import mmap
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from ...stores import files, filesystems
from .contender import State, rank_file

BARE_TRANSFER = "bare transfer"  # a bucket's limit
_BLOCK, _THREADS = 4 << 20, 8


def warm_blocks(count: int = _THREADS, size: int = _BLOCK) -> list[memoryview]:
    memory = mmap.mmap(-1, count * size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    memory.write(os.urandom(len(memory)))  # storage may treat zeros specially
    return [memoryview(memory)[start : start + size] for start in range(0, len(memory), size)]


def warm_free_memory(nbytes: int) -> None:
    """A virtual machine's host takes idle memory back, and whoever came first would pay to get it again."""
    with mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        for offset in range(0, nbytes, mmap.PAGESIZE):
            memory[offset] = 1


def is_direct(directory: str) -> bool:
    return filesystems.choose(directory, "auto").backend == "direct"


def _in_threads(task: Callable[[int], None]) -> None:
    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(task, range(_THREADS)))


def raw_write(directory: str, nbytes: int) -> Callable[[], None]:
    """As many bytes from warm memory, with no copy and no CRC, then fsync."""
    direct, blocks = is_direct(directory), warm_blocks()
    count = -(-nbytes // _BLOCK)

    def into_one_file() -> None:
        file = files.NewFile(rank_file(directory, ".raw"), direct=True, reserve=count * _BLOCK)

        def write(thread: int) -> None:
            for block in range(thread, count, _THREADS):
                file.write(blocks[thread], block * _BLOCK)

        _in_threads(write)
        file.finish()

    def write_own_file(thread: int) -> None:
        file = files.NewFile(rank_file(directory, f".{thread}.raw"))
        for position, _ in enumerate(range(thread, count, _THREADS)):
            file.write(blocks[thread], position * _BLOCK)
        file.finish()

    return into_one_file if direct else lambda: _in_threads(write_own_file)


def _data_files(directory: str) -> Iterator[str]:
    prefix = f"__{torch.distributed.get_rank()}_"
    return (os.path.join(directory, name) for name in os.listdir(directory) if name.startswith(prefix))


def raw_read(directory: str, paths: list[str] | None = None) -> Callable[[], None]:
    """By default, the paths are this rank's data files."""
    # Probed beside the checkpoint, which the other ranks are listing.
    flags = os.O_DIRECT if is_direct(os.path.dirname(directory)) else 0
    blocks = warm_blocks()

    def read(thread: int) -> None:
        for path in paths or _data_files(directory):
            fd = os.open(path, os.O_RDONLY | flags)
            for offset in range(thread * _BLOCK, os.fstat(fd).st_size, _THREADS * _BLOCK):
                os.preadv(fd, [blocks[thread]], offset)
            os.close(fd)

    return lambda: _in_threads(read)


def set_cache(directory: str, *, warm: bool) -> None:
    """Put a checkpoint into the page cache, or drop it from there."""
    for name in os.listdir(directory):
        set_file_cache(os.path.join(directory, name), warm=warm)


def set_file_cache(path: str, *, warm: bool) -> None:
    with open(path, "rb", buffering=0) as file:
        if not warm:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        while warm and file.read(_BLOCK):
            pass


def one_copy(state: State) -> Callable[[], None]:
    sources = list(state.values())
    targets = [torch.zeros(t.shape, dtype=t.dtype, pin_memory=t.is_cuda) for t in sources]

    def copy() -> None:
        torch._foreach_copy_(targets, sources, non_blocking=True)
        if sources[0].is_cuda:
            torch.cuda.synchronize()

    return copy
