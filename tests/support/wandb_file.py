"""Reads what an offline W&B run recorded: the file that `wandb sync` would upload."""

import json
import struct
import time
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from wandb.proto.wandb_internal_pb2 import Record

# The file is a LevelDB log: a header, then blocks of checksummed chunks, which join into protobuf records.
_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32768
_CHUNK_HEADER = struct.Struct("<IHB")
_WHOLE, _FIRST, _LAST = 1, 2, 4


@dataclass(frozen=True)
class Alert:
    title: str
    text: str
    level: str


@dataclass
class OfflineRun:
    history: list[dict[str, Any]] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    #: Newer W&B releases add the last logged value of each key.
    summary: dict[str, Any] = field(default_factory=dict)
    alerts: list[Alert] = field(default_factory=list)
    #: Each name or glob given to `define_metric`, with its step metric ("" if it has none).
    metrics: dict[str, str] = field(default_factory=dict)
    exit_code: int | None = None

    def rows(self, key: str) -> list[dict[str, Any]]:
        """The history rows that hold `key`."""
        return [row for row in self.history if key in row]


def read_run(directory: str | Path, timeout_s: float = 20) -> OfflineRun:
    """Reads the one run anywhere under `directory`, once it has ended."""
    files = {path.resolve() for path in Path(directory).rglob("*.wandb")}
    assert len(files) == 1, f"expected one W&B run under {directory}, found {sorted(files)}"
    (path,) = files
    # `wandb.finish()` can return before the service has flushed the file.
    deadline = time.monotonic() + timeout_s
    while (run := _parse(path)).exit_code is None:
        assert time.monotonic() < deadline, f"{path} has no exit record"
        time.sleep(0.05)
    return run


def _parse(path: Path) -> OfflineRun:
    run = OfflineRun()
    for record in _records(path.read_bytes()):
        match record.WhichOneof("record_type"):
            case "history":
                run.history.append(_values(record.history.item))
            case "run":
                run.config.update(_values(record.run.config.update))
            case "config":
                run.config.update(_values(record.config.update))
            case "summary":
                run.summary.update(_values(record.summary.update))
            case "alert":
                run.alerts.append(Alert(record.alert.title, record.alert.text, record.alert.level))
            case "metric":
                run.metrics[record.metric.name or record.metric.glob_name] = record.metric.step_metric
            case "exit":
                run.exit_code = record.exit.exit_code
    return run


def _values(items: Iterable[Any]) -> dict[str, Any]:
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def _records(log: bytes) -> Iterator[Record]:
    position, joined = _FILE_HEADER_BYTES, b""
    while position + _CHUNK_HEADER.size <= len(log):
        left_in_block = _BLOCK_BYTES - position % _BLOCK_BYTES
        if left_in_block < _CHUNK_HEADER.size:
            position += left_in_block
            continue
        checksum, length, kind = _CHUNK_HEADER.unpack_from(log, position)
        position += _CHUNK_HEADER.size + length
        if position > len(log):
            return  # Still being written.
        chunk = log[position - length : position]
        assert zlib.crc32(bytes([kind]) + chunk) == checksum, "damaged W&B record"
        joined = chunk if kind in (_WHOLE, _FIRST) else joined + chunk
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(joined)
