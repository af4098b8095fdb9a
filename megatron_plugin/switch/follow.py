"""`FAST_CKPT_FOLLOW`: copies what other processes log in a run's directory into this one's W&B run."""

import dataclasses
import json
import os
import threading
import time
from typing import Any

from ..config import FOLLOW_VARIABLE
from ..errors import describe
from ..timing.record import Alert, FailureRecord, LoadRecord, LocalSaveRecord, ResumeCheckRecord, SaveRecord
from ..timing.reporter import reporter
from ..timing.sinks import LOG_NAME
from ..timing.wandb_sink import WandbSink, active_run
from ..util.notices import warn_once
from . import saves

_LOOK_AGAIN_S = 1.0
_MAX_LINE_BYTES = 1 << 20
_KINDS: dict[str, Any] = {
    kind.event: kind
    for kind in (SaveRecord, LocalSaveRecord, LoadRecord, FailureRecord, ResumeCheckRecord, Alert)
}


def init_and_follow(original: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `wandb.init`."""
    known, run = active_run(), original(*args, **kwargs)
    if (
        run is not known
        and run is active_run()
        and (clock := saves.clock_for_a_load())
        and (sink := reporter.find_wandb(clock.config))
    ):
        path = os.path.abspath(os.environ[FOLLOW_VARIABLE].strip())
        follower = _Follower(path if path.endswith(".jsonl") else os.path.join(path, LOG_NAME), sink)
        sink.before_drain.append(follower.catch_up)
        threading.Thread(target=follower.run, name="fast-ckpt-follow", daemon=True).start()
    return run


class _Follower:
    def __init__(self, path: str, sink: WandbSink) -> None:
        self._path, self._sink = path, sink
        self._offset = os.path.getsize(path) if os.path.isfile(path) else 0  # earlier jobs had their own runs
        self._reading = threading.Lock()

    def run(self) -> None:
        while not self._sink.drained:
            self._read()
            time.sleep(_LOOK_AGAIN_S)

    def catch_up(self) -> None:
        last_look = threading.Thread(target=self._read, daemon=True)  # storage may hang
        last_look.start()
        last_look.join(_LOOK_AGAIN_S * 2)

    def _read(self) -> None:
        if reporter.has_timed_a_save:  # this process is one of the ranks, and has its own rows
            return
        try:
            with self._reading, open(self._path, "rb") as log:
                log.seek(self._offset)
                while (line := log.readline(_MAX_LINE_BYTES)).endswith(b"\n") or len(line) == _MAX_LINE_BYTES:
                    self._offset += len(line)
                    self._send(line)
        except FileNotFoundError:  # until the first save
            return
        except OSError as error:
            warn_once(f"cannot follow {self._path}: {describe(error)}")

    def _send(self, line: bytes) -> None:
        try:
            fields = json.loads(line)
            kind = _KINDS[fields["event"]]
            names = [field.name for field in dataclasses.fields(kind)]
            self._sink.send(kind(**{name: fields[name] for name in names if name in fields}))
        except (ValueError, LookupError, TypeError, RecursionError):
            warn_once(f"{self._path} has a line that is no record; it is left out")
