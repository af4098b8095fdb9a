"""Faults at the file layer."""

import contextlib
import fcntl
import os
import zipfile
from pathlib import Path
from unittest import mock

_FICLONE = 0x40049409


def path_of(target):
    return os.readlink(f"/proc/self/fd/{target}") if isinstance(target, int) else os.fspath(target)


@contextlib.contextmanager
def intercept(call, replacement, *, where=lambda path: path.endswith(".distcp")):
    """Send `os.<call>` on matching paths to `replacement(real, *arguments)`. Yields the paths that it hit."""
    real, hits = getattr(os, call), []

    def wrapper(target, *arguments, **keywords):
        if not where(path := path_of(target)):
            return real(target, *arguments, **keywords)
        hits.append(path)
        return replacement(real, target, *arguments, **keywords)

    with mock.patch.object(os, call, wrapper):
        yield hits


def failing(call, code, **where):
    def fail(real, target, *arguments, **keywords):
        if call == "close":  # the descriptor is gone even so
            real(target)
        raise OSError(code, os.strerror(code))

    return intercept(call, fail, **where)


def before_writes(action):
    return intercept("pwrite", lambda real, *arguments: (action(), real(*arguments))[1])


def reflinks_through(replacement):
    """Send each reflink to `replacement(target, source)`, which gets descriptors."""
    real = fcntl.ioctl

    def ioctl(target, request, *arguments):
        if request != _FICLONE:
            return real(target, request, *arguments)
        return replacement(target.fileno(), *arguments)

    return mock.patch.object(fcntl, "ioctl", ioctl)


def imitate_reflinks():
    """By copying, for a filesystem that has none."""
    return reflinks_through(lambda target, source: os.sendfile(target, source, 0, os.fstat(source).st_size))


def flip_bit(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def data_files(directory):
    return sorted(name for name in os.listdir(directory) if name.endswith(".distcp"))


def ranks_with_our_files(directory):
    """The ranks that wrote data with our writer, which fills pages and ends `.metadata` with a CRC."""
    sizes = {name: os.path.getsize(Path(directory, name)) for name in data_files(directory)}
    assert sizes, f"{directory} has no data files"
    if not Path(directory, ".metadata").read_bytes().endswith(b"fast-ckpt crc32", 0, -4):
        return set()
    assert not any(size % 4096 for size in sizes.values()), sizes
    return {int(name.split("_")[2]) for name, size in sizes.items() if size}


def is_our_zip(path):
    """`torch.save` begins its archive with the pickle, and our writer does not."""
    with zipfile.ZipFile(path) as archive:
        first = min(archive.infolist(), key=lambda member: member.header_offset)
    return not first.filename.endswith("data.pkl")


def assert_our_writer_ran(directory):
    assert ranks_with_our_files(directory), f"another writer wrote {directory}"
