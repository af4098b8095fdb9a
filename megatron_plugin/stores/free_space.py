"""How much room a filesystem has, where it says so."""

import shutil


def free_bytes(directory: str) -> int | None:
    """None if that is unknown. Some filesystems, such as a CephFS without statistics, report a size of 0."""
    usage = shutil.disk_usage(directory)
    return usage.free if usage.total else None
