"""The refusals that Mountpoint for Amazon S3 documents, at the file layer."""

import builtins
import contextlib
import errno
import os
import threading
from unittest import mock

from megatron_plugin.stores import filesystems

from . import faults


def _refuse(code):
    raise OSError(code, os.strerror(code))


@contextlib.contextmanager
def imitate_mountpoint(root, *, allow_delete=True):
    """Under `root`, a file is written once and in order, is not deleted while open, and is never renamed."""
    being_written, turn, real_open = {}, threading.Lock(), builtins.open

    def is_inside(path):
        return str(path).startswith(f"{root}/")

    def open_descriptor(real, path, flags, *rest, **keywords):
        if not flags & (os.O_WRONLY | os.O_RDWR):
            return real(path, flags, *rest, **keywords)
        with turn:
            if os.path.exists(path):
                _refuse(errno.EEXIST if flags & os.O_EXCL else errno.EPERM)
            being_written[fd := real(path, flags, *rest, **keywords)] = os.fspath(path)
            return fd

    def open_file(path, mode="r", *rest, **keywords):
        if is_inside(path) and set(mode) & set("wa+") and os.path.exists(path):
            _refuse(errno.EPERM)
        return real_open(path, mode, *rest, **keywords)

    def close(real, fd):
        with turn:
            being_written.pop(fd, None)
            real(fd)

    def unlink(real, path):
        with turn:
            if not allow_delete or os.fspath(path) in being_written.values():
                _refuse(errno.EPERM)
            real(path)

    def write(real, fd, content, offset):
        return real(fd, content, offset) if offset == os.fstat(fd).st_size else _refuse(errno.EINVAL)

    replacements = {"open": open_descriptor, "close": close, "unlink": unlink, "pwrite": write}
    with contextlib.ExitStack() as patches:
        for call, replacement in replacements.items():
            patches.enter_context(faults.intercept(call, replacement, where=is_inside))
        for call, code in {"rename": errno.ENOSYS, "replace": errno.ENOSYS, "link": errno.EPERM}.items():
            patches.enter_context(faults.failing(call, code, where=is_inside))
        patches.enter_context(faults.failing("symlink", errno.EPERM, where=lambda target: True))
        patches.enter_context(mock.patch.object(builtins, "open", open_file))
        patches.enter_context(mock.patch.object(filesystems, "filesystem_of", lambda _: "fuse"))
        yield
