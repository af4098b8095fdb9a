"""The package's logger, and warnings that are given once."""

import logging

logger = logging.getLogger("megatron_plugin")
_given: set[str] = set()


def warn(message: str) -> None:
    logger.warning("fast-ckpt: %s", message)


def warn_once(message: str, *, key: str | None = None) -> None:
    """Warn once per process for each `key`, which is the message unless given."""
    if (key or message) not in _given:
        _given.add(key or message)
        warn(message)
