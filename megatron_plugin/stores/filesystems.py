"""Chooses how to write to a directory, from its filesystem and a real write."""

import errno
import mmap
import os

from ..format.layout import PAGE
from ..util.notices import logger, warn_once
from . import files
from .base import Storage, Target

BUCKET_ADVICE = "If it is Mountpoint for S3, save to the bucket's s3:// URL, or mount it with --allow-delete"
_FILESYSTEMS = {
    **dict.fromkeys(("ext4", "ext3", "xfs", "btrfs", "f2fs", "overlay"), Storage.LOCAL),
    **dict.fromkeys(("lustre", "gpfs", "nfs", "nfs4", "beegfs", "wekafs", "ceph", "panfs"), Storage.NETWORK),
    **dict.fromkeys(("tmpfs", "ramfs"), Storage.MEMORY),
}


def filesystem_of(directory: str) -> str:
    path, best, name = os.path.join(os.path.realpath(directory), ""), -1, "unknown"
    try:
        with open("/proc/self/mounts", errors="surrogateescape") as mounts:
            for line in mounts:
                _, mount_point, kind, *_ = line.split()
                mount_point = os.path.join(mount_point.replace("\\040", " "), "")
                if path.startswith(mount_point) and len(mount_point) >= best:
                    best, name = len(mount_point), kind
    except OSError:
        pass
    return name


def storage_of(directory: str) -> Storage:
    return _FILESYSTEMS.get(filesystem_of(directory), Storage.UNKNOWN)


def is_sealed(path: str, error: OSError) -> bool:
    """Whether a change of a file was refused by a mount that takes only new files, as Mountpoint does."""
    if error.errno not in (errno.EPERM, errno.EACCES, errno.EBUSY, errno.EINVAL):
        return False
    directory = os.path.dirname(path) or "."
    has_permission = os.access(path if os.path.exists(path) else directory, os.W_OK)
    return has_permission and storage_of(directory) is Storage.UNKNOWN


def prefers_direct(backend: str, storage: Storage) -> bool:
    return backend == "direct" or (backend == "auto" and storage in (Storage.LOCAL, Storage.NETWORK))


def choose(directory: str, backend: str) -> Target:
    if (storage := storage_of(directory)) is Storage.UNKNOWN:
        _check_takes_deletions(directory)
    direct = prefers_direct(backend, storage) and _takes_direct_writes(directory)
    logger.debug("%s is %s storage; backend=%s, direct=%s", directory, storage.name.lower(), backend, direct)
    return Target("direct" if direct else "buffered", storage)


def _check_takes_deletions(directory: str) -> None:
    """Without them no lock is ever released, and no tracker replaced."""
    files.write_new(path := files.temporary_name(os.path.join(directory, "probe")), b"probe")
    try:
        os.unlink(path)
    except FileNotFoundError:  # a commit has tidied the directory
        pass
    except PermissionError as error:
        raise OSError(error.errno, f"this mount deletes no files. {BUCKET_ADVICE}", directory) from None


def _takes_direct_writes(directory: str) -> bool:
    path = files.temporary_name(os.path.join(directory, "probe"))
    try:
        with files.naming(path):
            fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o600)
            try:
                page = mmap.mmap(-1, PAGE)
                for offset in (PAGE, 0):  # out of order, as the writers will
                    os.pwrite(fd, page, offset)
            finally:
                os.close(fd)
    except OSError as error:
        if error.errno not in files.UNSUPPORTED:
            raise
        warn_once(
            f"{directory} refuses O_DIRECT or unordered writes ({error.strerror}); using buffered writes",
            key=f"O_DIRECT {filesystem_of(directory)}",
        )
        return False
    finally:
        files.remove(path)
    return True
