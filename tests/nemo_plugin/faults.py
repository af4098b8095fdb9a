"""Faults at the file layer: in a rank's writes, and in files at rest."""

import collections
import errno
import os
import pickle
import signal
import sys
import threading
import time
import zipfile
from pathlib import Path

import torch

from tests.support.copies import copy_before_each_change
from tests.support.faults import imitate_reflinks
from tests.support.moments import zero_a_moment_after

# A job sets this to let held writes go on.
release = threading.Event()
# This rank's bytes that reached data files, by their directory.
written = collections.Counter[str]()


def install(
    rank: int,
    *,
    delay_s: float = 0,
    disk_full_at: str | None = None,
    on_rank: int = 0,
    hold: str | None = None,
    unwritable: str | None = None,
    own_directories: bool = False,
    no_links: bool = False,
    reflinks: bool = False,
    copies: tuple[str, str] | None = None,
    loses_a_moment_after: str | None = None,
) -> None:
    """The texts are parts of a path. Only `unwritable` affects more than the writer threads."""
    pwrite, link, counting = os.pwrite, os.link, threading.Lock()

    def faulty(fd: int, content: bytes, offset: int) -> int:
        path = os.readlink(f"/proc/self/fd/{fd}")
        if (
            threading.current_thread() is not threading.main_thread()
            and rank == on_rank
            and ".probe." not in path
        ):
            time.sleep(delay_s)
            if disk_full_at and disk_full_at in path:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if hold and hold in path:
                assert release.wait(60), "training waited for an async save"
        count = pwrite(fd, content, offset)
        if path.endswith(".distcp"):
            with counting:
                written[os.path.dirname(path)] += count
        return count

    def faulty_link(source: str, path: str) -> None:
        if no_links:
            raise OSError(errno.EPERM, os.strerror(errno.EPERM))
        if disk_full_at and disk_full_at in path:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        link(source, path)

    def refuse(event: str, args: tuple) -> None:
        if event == "open" and unwritable in str(args[0]) and args[2] & os.O_WRONLY:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.pwrite = faulty
    if (no_links or disk_full_at) and rank == on_rank:
        os.link = faulty_link
    if reflinks:
        imitate_reflinks().start()
    if copies:
        copy_before_each_change(*copies)
    if loses_a_moment_after:
        zero_a_moment_after(loses_a_moment_after)
    if unwritable:
        sys.addaudithook(refuse)
    if own_directories:
        os.mkdir(f"disk{rank}")
        os.chdir(f"disk{rank}")


def wait_for_commits() -> None:
    """What a kill leaves must not depend on the machine's speed."""
    for thread in threading.enumerate():
        if thread.name.endswith("commit"):
            thread.join()


def die_together() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    signal.raise_signal(signal.SIGKILL)


def flip_weight(checkpoint: Path, key: str = "") -> None:
    """Flips one bit in a file's largest or last tensor, or in a DCP directory's largest with `key`."""
    if checkpoint.suffix == ".safetensors":
        path, offset = checkpoint, checkpoint.stat().st_size - 1
    elif checkpoint.is_file():
        with zipfile.ZipFile(checkpoint) as archive:
            tensors = [member for member in archive.infolist() if "/data/" in member.filename]
        largest = max(tensors, key=lambda member: member.file_size)
        path, offset = checkpoint, largest.header_offset + largest.file_size // 2
    else:
        items = pickle.loads((checkpoint / ".metadata").read_bytes()).storage_data.items()
        places = [place for index, place in items if key in index.fqn and index.offset is not None]
        place = max(places, key=lambda place: place.length)
        path, offset = checkpoint / place.relative_path, place.offset + place.length // 2
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), offset)
