"""Faults at the file layer: in a rank's writes, and in files at rest."""

import errno
import os
import threading
import time
import zipfile
from pathlib import Path

# A job sets this to let held writes go on.
release = threading.Event()


def install(
    rank: int,
    *,
    delay_s: float = 0,
    disk_full_at: str | None = None,
    on_rank: int = 0,
    hold: str | None = None,
) -> None:
    """`disk_full_at` and `hold` are parts of a path. Only the writer threads' writes are affected."""
    pwrite = os.pwrite

    def faulty(fd: int, content: bytes, offset: int) -> int:
        path = os.readlink(f"/proc/self/fd/{fd}")
        if threading.current_thread() is not threading.main_thread() and rank == on_rank:
            time.sleep(delay_s)
            if disk_full_at and disk_full_at in path:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if hold and hold in path:
                assert release.wait(60), "training waited for an async save"
        return pwrite(fd, content, offset)

    os.pwrite = faulty


def flip_weight(checkpoint: Path, key: str = "") -> None:
    """Flips one bit in a `.ckpt` file's largest tensor, or in a DCP directory's largest with `key`."""
    if checkpoint.is_file():
        with zipfile.ZipFile(checkpoint) as archive:
            tensors = [member for member in archive.infolist() if "/data/" in member.filename]
        largest = max(tensors, key=lambda member: member.file_size)
        path, offset = checkpoint, largest.header_offset + largest.file_size // 2
    else:
        from megatron_plugin.stores.input_file import read_index

        entries = [entry for name, entry in read_index(str(checkpoint)).tensors.items() if key in name]
        place = max((c.extent for entry in entries for c in entry.chunks.values()), key=lambda p: p.length)
        path, offset = checkpoint / place.file, place.offset + place.length // 2
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), offset)
