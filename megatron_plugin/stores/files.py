"""Durable file operations. Every error names its path."""

import contextlib
import errno
import fcntl
import functools
import io
import os
import secrets
from collections.abc import Iterator

from zlib_ng.zlib_ng import crc32

from ..format.layout import PAGE
from ..util.notices import warn_once
from ..util.threads import within
from . import descriptors, libc

UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV}
TEMPORARY_SUFFIX = ".fast-ckpt-tmp"
_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_NAME_BYTES = 200  # of the 255 that a name may have
_CHUNK_BYTES = 4 << 20
_FICLONE = 0x40049409  # which `fcntl` names only from Python 3.12
_synced_ancestors: set[str] = set()


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        error.filename = error.filename or path
        raise


def exists(path: str) -> bool:
    """Unlike `os.path.exists`, it does not take an I/O error for a missing file."""
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def version(status: os.stat_result) -> tuple[int, ...]:
    """Device, inode, size and time. Another version means that the file was replaced or changed."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def tree(directory: str) -> list[str]:
    """The relative paths of all files and links under `directory`, if there is one."""
    names = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(directory) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                names += [f"{entry.name}/{inner}" for inner in tree(entry.path)]
            else:
                names.append(entry.name)
    return names


def chunks_of(path: str, timeout: float | None = None) -> Iterator[bytes]:
    # A buffered file could not be closed while a read of it hangs.
    with naming(path), within(timeout, path, lambda: io.FileIO(path)) as file:
        yield from iter(lambda: within(timeout, path, lambda: file.read(_CHUNK_BYTES)), b"")


def crc_of(path: str, timeout: float | None = None) -> int:
    return functools.reduce(lambda crc, chunk: crc32(chunk, crc), chunks_of(path, timeout), 0)


class NewFile:
    """A file that did not exist. Threads may write to it at once."""

    def __init__(
        self, path: str, *, direct: bool = False, reserve: int = 0, mode: int = 0o666, durable: bool = True
    ) -> None:
        self.path, self._durable = path, durable
        with naming(path):
            self._fd = descriptors.open_unshared(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            self.direct = False
            self._version: tuple[int, ...] = ()
            try:
                self._version = version(os.fstat(self._fd))[:2]
                if direct:
                    self._set_direct(True)
                if self.direct and reserve:
                    self._reserve(reserve)
            except BaseException:
                self.abandon()
                raise

    def write(self, content: bytes | memoryview, offset: int) -> None:
        view, done = memoryview(content), 0
        with naming(self.path):
            while done < len(view):
                direct = self.direct
                try:
                    written = os.pwrite(self._fd, view[done:], offset + done)
                except InterruptedError:
                    continue
                except OSError as error:
                    if not direct or error.errno != errno.EINVAL:
                        raise
                    self._set_direct(False)
                    continue
                if not written:
                    raise OSError(errno.EIO, "a write made no progress")
                if direct and written < PAGE:
                    self._set_direct(False)
                elif direct:
                    written -= written % PAGE  # the next write must start on a page too
                done += written
        if self._durable and not self.direct:
            # Storage works while later blocks are copied. Any error surfaces in fsync.
            libc.start_writeback(self._fd, offset, len(view))

    def finish(self) -> None:
        """Make the content durable and close. Network filesystems report lost writes in either call."""
        fd, self._fd = self._fd, -1
        with naming(self.path):
            try:
                if self._durable:
                    os.fsync(fd)
            finally:
                self._close(fd)

    def abandon(self) -> None:
        fd, self._fd = self._fd, -1
        if fd >= 0:
            with contextlib.suppress(OSError):
                self._close(fd)

    def is_at_its_path(self) -> bool:
        """True if the path still names the very file that this object created. False after any error."""
        try:
            found = version(os.lstat(self.path))
        except OSError:
            return False
        own = self._version
        return bool(own) and found[: len(own)] == own

    def _close(self, fd: int) -> None:
        # Once the file is closed, another may get its inode number, so that alone no longer identifies it.
        try:
            self._version = version(os.fstat(fd))
        except OSError:
            self._version = ()
        finally:
            descriptors.close(fd)

    def _set_direct(self, wanted: bool) -> None:
        try:
            fcntl.fcntl(self._fd, fcntl.F_SETFL, os.O_DIRECT if wanted else 0)
            self.direct = wanted
        except OSError as error:
            if not wanted or error.errno not in UNSUPPORTED:
                raise
        if not self.direct:
            warn_once(f"{self.path} refuses O_DIRECT; writing through the page cache", key="O_DIRECT file")

    def _reserve(self, nbytes: int) -> None:
        # Direct writes that extend a file wait for each other; writes into reserved space don't.
        code = libc.fallocate(self._fd, nbytes)
        if code in _NO_ROOM:
            raise OSError(code, os.strerror(code))
        if code:
            warn_once(f"{self.path} refuses fallocate; writing without reserving space", key="fallocate")


def write_new(path: str, content: bytes) -> None:
    file = NewFile(path)
    try:
        file.write(content, 0)
        file.finish()
    except BaseException:
        file.abandon()
        remove(path)
        raise


def token() -> str:
    return secrets.token_hex(4)


def temporary_name(path: str) -> str:
    directory, name = os.path.split(path)
    start = os.fsencode(name.lstrip("."))[:_NAME_BYTES].decode(errors="ignore")
    return os.path.join(directory, f".{start}.{token()}{TEMPORARY_SUFFIX}")


def publish(temporary: str, path: str) -> None:
    """Give a durable file its real name. The directory is not synced."""
    try:
        os.replace(temporary, path)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        warn_once(f"{path} can't be renamed into place; copying it, which is not atomic", key="rename")
        remove(path)
        with open(temporary, "rb") as source:
            copy, offset = NewFile(path), 0
            try:
                while chunk := source.read(16 << 20):
                    copy.write(chunk, offset)
                    offset += len(chunk)
                copy.finish()
            finally:
                copy.abandon()
        remove(temporary)


def link(source: str, path: str) -> bool:
    """False if the filesystem has no hard links between the two. Nothing is synced."""
    try:
        os.link(source, path)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return False
    return True


def clone(source: int, path: str, nbytes: int) -> None:
    """A new file that shares the first `nbytes` of an open one, until either changes. It is not synced."""
    with naming(path), open(path, "xb") as file:
        try:
            fcntl.ioctl(file, _FICLONE, source)
            if os.fstat(file.fileno()).st_size != os.fstat(source).st_size:
                raise OSError(errno.EIO, "the clone is incomplete")  # which some kernels call a success
            file.truncate(nbytes)
        except BaseException:
            remove(path)
            raise


def replace_durably(path: str, content: bytes) -> None:
    """After a crash at any instant, `path` has its old content or the new."""
    temporary = temporary_name(path)
    write_new(temporary, content)
    try:
        publish(temporary, path)
    except BaseException:
        remove(temporary)
        raise
    sync_directory(os.path.dirname(path))


def replace_unsynced(path: str, content: bytes) -> None:
    with naming(path), open(temporary := temporary_name(path), "xb") as file:
        file.write(content)
    os.replace(temporary, path)


def sync_file(path: str) -> None:
    with naming(path):
        fd = descriptors.open_unshared(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            descriptors.close(fd)


def sync_directory(path: str) -> None:
    try:
        sync_file(path or ".")
    except OSError as error:
        if error.errno not in UNSUPPORTED | {errno.EACCES, errno.EBADF}:
            raise
        warn_once(f"{path} refuses directory fsync; relying on the filesystem's own order", key="dir fsync")


def sync_ancestors(directory: str) -> None:
    """Make the names that lead to `directory` durable, since the job may have just made them."""
    parent = os.path.dirname(os.path.realpath(directory))
    sync_directory(parent)
    while parent not in _synced_ancestors and not os.path.ismount(parent):
        _synced_ancestors.add(parent)
        parent = os.path.dirname(parent)
        if os.access(parent, os.W_OK):
            sync_directory(parent)


def remove(path: str) -> None:
    """Best effort, for files that nothing refers to."""
    with contextlib.suppress(OSError):
        os.unlink(path)
