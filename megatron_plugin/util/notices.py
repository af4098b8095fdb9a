"""The package's logger, and warnings that a job gives once."""

import contextlib
import hashlib
import logging
import os
import sys
from collections.abc import Iterator

from ..errors import printable

logger = logging.getLogger("megatron_plugin")
_given: set[str] = set()
_collections: list[dict[str, str]] = []


def warn(message: str) -> None:
    logger.warning("fast-ckpt: %s", printable(message))


def warn_once(message: str, *, key: str | None = None) -> None:
    """Warn once for each `key`, which is the message unless given, however many ranks have the cause."""
    key = key or message
    if _collections:
        _collections[-1].setdefault(key, message)
    elif key not in _given:
        _given.add(key)
        if is_first_in_job(key):
            warn(message)


@contextlib.contextmanager
def collected_warnings() -> Iterator[dict[str, str]]:
    """Meanwhile `warn_once` logs nothing, and puts each key's first message in the result, on any thread."""
    _collections.append(collection := dict[str, str]())
    try:
        yield collection
    finally:
        _collections.pop()


def is_first_in_job(key: str) -> bool:
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        # Only settings are read this early, and every rank has the same.
        return os.environ.get("RANK", "0") == "0"
    from .torch_private import rendezvous_store

    digest = hashlib.sha256(key.encode(errors="replace")).hexdigest()
    try:
        return dist.get_world_size() == 1 or rendezvous_store().add(f"fast_ckpt/warned/{digest}", 1) == 1
    except RuntimeError:  # the store's host is gone
        return True
