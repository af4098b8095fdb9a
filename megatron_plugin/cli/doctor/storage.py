"""Tries a directory or a bucket, under a hidden name that is removed afterwards."""

from ...config import FastCkptConfig
from ...util.notices import collected_warnings
from ...util.paths import absolute, is_url
from . import bucket, directory
from .findings import Findings


def examine(path: str, config: FastCkptConfig | None, timeout: float) -> Findings:
    """Without a `config`, which means that a setting is bad, everything but a save is tried."""
    found = Findings(absolute(path))
    place = bucket if is_url(path) else directory
    with collected_warnings() as warnings:
        place.examine(found, config, min(timeout, config.timeout) if config else timeout)
    found.notes += [message for key, message in warnings.items() if key not in found.explained]
    return found
