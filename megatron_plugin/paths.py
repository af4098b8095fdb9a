"""Paths as the kernel reads them."""

import os

Location = str | os.PathLike[str]


def is_url(path: Location) -> bool:
    """Also for `Path("s3://bucket")`, which has lost a slash."""
    scheme, separator, _ = os.fspath(path).partition(":/")
    return bool(separator) and scheme.isalnum()


def absolute(path: Location) -> str:
    """Unlike `abspath`, it follows a symlink before `..`. Unlike `realpath`, it keeps other links' names."""
    if is_url(path):
        return os.fspath(path).rstrip("/")
    before, dots, after = f"/{os.fspath(path)}/".rpartition("/../")
    if not dots:
        return os.path.abspath(path)
    return os.path.normpath(f"{os.path.realpath((before + dots)[1:]).rstrip('/')}/{after.lstrip('/')}")
