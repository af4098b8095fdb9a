"""Turns the `aio` block of a DeepSpeed config into our settings, by what each key means there.

DeepSpeed starts `intra_op_parallelism` I/O threads, and each keeps `queue_depth` requests of `block_size`
bytes in flight. A writer of ours has one write in flight, so the product is our `writers`. Our own
`intra_op_parallelism` counts torch's threads, and has only the name in common.
"""

from typing import Any

from ..errors import ConfigError
from ..util.notices import warn_once
from . import values

_THREADS, _OLD_THREADS = "intra_op_parallelism", "thread_count"
_DEEPSPEED_DEFAULTS = {"queue_depth": 8, _THREADS: 1}
_WITHOUT_EFFECT = ("single_submit", "overlap_events", "use_gds")
_KEYS = ("block_size", *_DEEPSPEED_DEFAULTS, _OLD_THREADS, *_WITHOUT_EFFECT)


def settings_from(block: object, source: str, max_writers: int) -> dict[str, Any]:
    """`source` ends each message's subject, as in " in the aio block of FILE"."""
    if block is None:
        return {}
    if not isinstance(block, dict):
        raise ConfigError(f"found {block!r}{source}: expected keys such as block_size and queue_depth")
    for key, value in block.items():
        if key not in _KEYS:
            raise ConfigError(
                f"unknown key {key}={value!r}{source}; the nearest valid name is {values.nearest(key, _KEYS)}"
            )
    given = {key: value for key, value in block.items() if value is not None and values.word(value) != "auto"}
    if idle := [key for key in _WITHOUT_EFFECT if key in given]:
        warn_once(
            f"{', '.join(idle)}{source}: no effect here, as we use neither libaio nor GPUDirect Storage"
        )

    settings = {"block_size": given.get("block_size")}
    counts = {
        key: _count(key, given[key], source) for key in (*_DEEPSPEED_DEFAULTS, _OLD_THREADS) if key in given
    }
    if _OLD_THREADS in counts:
        outcome = f"{_THREADS}, its new name, wins" if _THREADS in counts else f"rename it to {_THREADS}"
        warn_once(f"{_OLD_THREADS}{source} is deprecated: {outcome}")
        counts.setdefault(_THREADS, counts[_OLD_THREADS])
    if counts:
        counts = _DEEPSPEED_DEFAULTS | counts
        in_flight = counts["queue_depth"] * counts[_THREADS]
        if in_flight > max_writers:
            warn_once(
                f"queue_depth x {_THREADS}{source} is {in_flight}; using the most writers, {max_writers}"
            )
        settings["writers"] = min(in_flight, max_writers)
    return settings


def _count(key: str, value: object, source: str) -> int:
    try:
        return values.count(value)
    except ValueError as error:
        raise ConfigError(f"bad value {key}={value!r}{source}: expected {error}") from None
