"""A new directory or prefix for a command's own files, of which nothing is left afterwards."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator

from ..errors import FastCkptError
from ..stores import bucket_at, why_unserved
from ..stores.objects.store import ObjectStore
from ..util.paths import Location, is_url


def served_bucket(url: Location, timeout: float | None = None) -> ObjectStore:
    if not (store := bucket_at(url, timeout)):
        raise FastCkptError(why_unserved(url))
    return store


@contextlib.contextmanager
def scratch_in(directory: str, prefix: str) -> Iterator[str]:
    if not is_url(directory):
        with tempfile.TemporaryDirectory(prefix=prefix, dir=directory) as scratch:
            yield scratch
        return
    scratch = os.path.join(served_bucket(directory).path, prefix + secrets.token_hex(8))
    try:
        yield scratch
    except BaseException as error:
        try:
            empty_prefix(scratch)
        except OSError as failure:
            raise error from failure  # the first says more
        raise
    empty_prefix(scratch)


def empty_prefix(url: str, timeout: float | None = None) -> None:
    """Its objects and its unfinished uploads."""
    store = served_bucket(url, timeout)
    key = store.key_of("")
    store.bucket.delete([f"{key}/{name}" for name in store.bucket.tree(key)])
    with contextlib.suppress(PermissionError):  # listing uploads is a permission of its own
        for upload in store.bucket.unfinished(f"{key}/"):
            store.bucket.abort(upload)
