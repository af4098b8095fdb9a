"""Valid inputs, to be damaged."""

import dataclasses
import json
import pickle
from pathlib import Path

import torch

from megatron_plugin.format.lineage import Lineage, Node
from megatron_plugin.timing.record import Alert, FailureRecord, LoadRecord
from tests.fuzz.readers import saved
from tests.support.records import save_record

METADATA = [
    path.read_bytes()
    for path in sorted((Path(__file__).parents[1] / "strategies/stock_checkpoints").glob("*/.metadata"))
]
SHARDS = [
    saved(tensor)
    for tensor in (torch.ones(6, 5), torch.ones(6, 5).t(), torch.ones(4).to(torch.uint16), torch.ones(0, 3))
]
TRAIN_STATE = saved({"step": torch.tensor(9), "do_train": torch.tensor(True), "release": False})
CONFIGS = [
    b"# tuned\nbackend: direct\nwriters: &n 10\nkeep: *n\nblock_size: 8MiB\ntimeout: 10 min\n"
    b"cpu_fraction: 50%\nlog_file: ~/log\naio:\n  queue_depth: 4\n",
    b'{"writers": 10, "fallback": false, "staging_limit": "1g", "aio": {"block_size": 262144}}',
]


def log_line(event=None, **changes):
    event = event or save_record("run", 100)
    head = {"format": 1, "event": event.event, "time": 100.0, "attempt": "a"}
    return json.dumps(head | dataclasses.asdict(event) | changes).encode() + b"\n"


LOG = b"".join(
    [
        log_line(LoadRecord(step=0, path="run", load_s=1.0, load_bytes=4000, load_throughput_gb_s=1.0)),
        log_line(),
        log_line(step=200, time=205.0),
        log_line(FailureRecord(step=300, path="run", error="ENOSPC")),
        log_line(Alert("Slow checkpoint save", "twice the median")),
    ]
)
LINEAGE = Lineage({"a": Node(1, "0f", None), "b": Node(2, "1e", "a", True, "a flipped bit")}, "b").content()


def metadata_with(change, protocol=4):
    """A stock `.metadata`, after `change(metadata, a tensor's entry, an item's place)`."""
    metadata = pickle.loads(METADATA[-1])
    entry = next(entry for entry in metadata.state_dict_metadata.values() if hasattr(entry, "chunks"))
    change(metadata, entry, next(iter(metadata.storage_data.values())))
    return pickle.dumps(metadata, protocol)
