"""`fast-ckpt doctor`: what the switch will do in this environment, and on this storage."""

import argparse
import signal
from typing import Any

from ...config import values
from ..options import typed
from ..terminal import show_json
from . import environment, settings, trainers
from .masking import masked
from .text import show

_WOULD_FAIL, _COULD_NOT_CHECK = 1, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", nargs="?", type=typed(_path), metavar="PATH", help="the directory or bucket to save to"
    )
    parser.add_argument(
        "--timeout",
        type=typed(values.duration),
        default=180.0,
        metavar="TIME",
        help="how long to wait for each trainer's import, and for storage (default: 3min)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # Clean up as after Ctrl-C.
    try:
        report = masked(_examine(arguments.path, arguments.timeout))
    finally:
        signal.signal(signal.SIGTERM, previous)
    if arguments.json:
        show_json(report)
    else:
        show(report)
    if report["failures"]:
        return _WOULD_FAIL
    return _COULD_NOT_CHECK if report["storage"] and report["storage"]["unchecked"] else 0


def _examine(path: str | None, timeout: float) -> dict[str, Any]:
    config, chosen = settings.examine()
    report: dict[str, Any] = {
        "environment": environment.examine(timeout),
        "trainers": trainers.examine(timeout, has_local_tier=bool(config and config.local_dir)),
        "settings": chosen,
        "storage": None,
        "failures": list(chosen["errors"]),
    }
    if path:
        from . import storage  # It imports torch, which each trainer's process would then do for nothing.

        found = storage.examine(path, config, timeout)
        report["storage"] = found.as_json()
        report["failures"] += found.failures
    return report


def _path(text: str) -> str:
    if not text:  # A script's variable that is not set must not pass for a check of its storage.
        raise ValueError("a directory or a URL")
    return text
