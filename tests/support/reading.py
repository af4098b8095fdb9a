"""What a process has read, as the kernel counts it."""

import contextlib
import re
from pathlib import Path
from types import SimpleNamespace


def _so_far():
    return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])


@contextlib.contextmanager
def bytes_read():
    """From any file. What arrives on a socket does not count."""
    counted, before = SimpleNamespace(), _so_far()
    yield counted
    counted.nbytes = _so_far() - before
