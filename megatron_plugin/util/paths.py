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
        scheme, _, rest = os.fspath(path).partition(":/")
        return f"{scheme}://{rest.removeprefix('/')}".rstrip("/") if rest.strip("/") else f"{scheme}://"
    before, dots, after = f"/{os.fspath(path)}/".rpartition("/../")
    if not dots:
        return os.path.abspath(path)
    return os.path.normpath(f"{os.path.realpath((before + dots)[1:]).rstrip('/')}/{after.lstrip('/')}")


def parent_and_name(path: Location) -> tuple[str, str]:
    """A whole bucket is its own parent, and has no name in it."""
    path = absolute(path)
    return (path, "") if is_url(path) and path.count("/") == 2 else os.path.split(path)
