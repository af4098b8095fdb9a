"""The simple sinks: console, JSON Lines and TensorBoard."""

import dataclasses
import json
import os
import secrets
import sys
import time
from typing import Any

from ..errors import ConfigError, printable
from ..stores import store_at, why_unserved
from ..stores.filesystems import is_sealed
from ..stores.posix import PosixStore
from ..util.paths import is_url, parent_and_name
from .record import Event, LoadRecord, LocalSaveRecord, Record, ResumeCheckRecord, SaveRecord

LOG_NAME = "fast_ckpt_log.jsonl"
LOG_FORMAT = 1
# Tells a restart from the run before it in one log.
_ATTEMPT = secrets.token_hex(4)


def to_console(event: Event) -> None:
    is_routine = isinstance(event, SaveRecord | LocalSaveRecord | LoadRecord | ResumeCheckRecord)
    stream = sys.stdout if is_routine else sys.stderr
    stream.write(f"fast-ckpt: {printable(event)}\n")
    stream.flush()


def to_log_file(event: Event, path: str) -> None:
    line = {"format": LOG_FORMAT, "event": event.event, "time": time.time(), "attempt": _ATTEMPT}
    text = json.dumps(line | dataclasses.asdict(event)).encode() + b"\n"
    if is_url(path):
        folder, name = parent_and_name(path)
        if not (store := store_at(folder)):
            raise ConfigError(why_unserved(path))
        return store.append(name, text)
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    try:
        _append(path, text)
    except OSError as error:
        if not is_sealed(path, error):
            raise
        PosixStore(os.path.dirname(path) or ".").append(
            os.path.basename(path), text
        )  # writes all of it again


def _append(path: str, text: bytes) -> None:
    with open(path, "ab+") as file:
        if file.tell():
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":  # a killed job tore its last line
                text = b"\n" + text
        file.write(text)


def to_tensorboard(event: Event, writer: Any) -> None:
    if isinstance(event, Record):
        for key, value in event.metrics().items():
            writer.add_scalar(key, value, event.step)
        writer.flush()
