"""Makes a process a node of its own, with its own host name and disk. Needs no root."""

import ctypes
import os
import socket
from pathlib import Path

_USER_MOUNTS_AND_HOST_NAME = 0x10000000 | 0x00020000 | 0x04000000
_BIND, _PRIVATE_THROUGHOUT = 0x1000, 0x40000 | 0x4000


def become_node(disk, mount):
    """The node is named as `disk` is, and sees that at `mount`. Call it before any thread is started."""
    libc, ids = ctypes.CDLL(None, use_errno=True), {"uid": os.getuid(), "gid": os.getgid()}
    for path in (disk, mount):
        os.makedirs(path, exist_ok=True)
    assert not libc.unshare(_USER_MOUNTS_AND_HOST_NAME), os.strerror(ctypes.get_errno())
    Path("/proc/self/setgroups").write_text("deny")
    for kind, own in ids.items():
        Path(f"/proc/self/{kind}_map").write_text(f"{own} {own} 1")
    assert not libc.mount(None, b"/", None, _PRIVATE_THROUGHOUT, None)
    assert not libc.mount(os.fsencode(disk), os.fsencode(mount), None, _BIND, None)
    socket.sethostname(os.path.basename(disk))


def local_steps(disk):
    return sorted(int(path.name[5:]) for path in Path(disk).glob("*/iter_*"))


def copies_of_files(disks, step):
    """How many nodes hold each data file."""
    names = [path.name for disk in disks for path in Path(disk).glob(f"*/iter_{step:07d}/*.distcp")]
    return {name: names.count(name) for name in names}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]
