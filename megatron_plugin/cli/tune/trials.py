"""Times saves in a scratch directory. The ranks are processes, so that a deadline or Ctrl-C can end them."""

import contextlib
import multiprocessing
import os
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection

from ...config import FastCkptConfig
from ...engine import budget
from ...errors import FastCkptError
from ...stores import filesystems
from ...stores.base import Storage
from ...stores.free_space import free_bytes
from ...timing.record import format_bytes
from ...util.paths import is_url
from ..scratch import scratch_in, served_bucket
from .rank import SHARD_BYTES, serve
from .search import DEFAULT, OutOfTime, Settings

_MIN_BYTES, _MAX_BYTES = 32 << 20, 4 << 30
_TRIALS_IN_BUDGET = 100
_SHARE_OF_FREE_SPACE = 0.25


class StorageTrials:
    def __init__(self, directory: str, ranks: list[Connection], deadline: float) -> None:
        self.nbytes = _MIN_BYTES  # per rank
        self._directory, self._ranks, self._deadline = directory, ranks, deadline
        self._automatic = (
            served_bucket(directory).target("auto")
            if is_url(directory)
            else filesystems.choose(directory, "auto")
        )

    def backends(self) -> list[str]:
        if self._automatic.storage is Storage.OBJECT:
            return []
        if self._automatic.storage is Storage.UNKNOWN:
            return ["buffered"]  # such storage may accept a write out of order and lose it
        return sorted({"buffered", filesystems.choose(self._directory, "direct").backend})

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def resolve(self, settings: Settings) -> Settings:
        config = _config(settings)
        target = self._automatic._replace(backend=settings.backend or self._automatic.backend)
        writers = budget.threads(config, target.storage).writers
        files = budget.file_count(config, target, writers, self.nbytes)
        return Settings(target.backend, writers, config.block_size, files)

    def calibrate(self) -> None:
        """Make a trial as large as the time and the free space allow."""
        most = _MAX_BYTES
        if not is_url(self._directory) and (free := free_bytes(self._directory)) is not None:
            most = min(most, int(free * _SHARE_OF_FREE_SPACE / len(self._ranks)))
            if most < _MIN_BYTES:
                raise FastCkptError(f"{os.path.dirname(self._directory)} has only {format_bytes(free)} free")
        wanted_s = self.seconds_left() / _TRIALS_IN_BUDGET
        for _ in range(3):
            nbytes = min(most, int(self.nbytes * min(8, wanted_s / self.measure(DEFAULT))))
            self.nbytes = max(_MIN_BYTES, nbytes - nbytes % SHARD_BYTES)

    def measure(self, settings: Settings) -> float:
        self._step((_config(settings), self.nbytes))
        seconds = self._step("write")
        self._step("delete")
        return seconds

    def _step(self, command: object) -> float:
        try:
            for rank in self._ranks:
                rank.send(command)
            return max(map(self._reply, range(len(self._ranks))))
        except (EOFError, ConnectionError):
            raise FastCkptError("a writing process died; it may have run out of memory") from None

    def _reply(self, rank: int) -> float:
        if not self._ranks[rank].poll(max(0.0, self.seconds_left())):
            raise OutOfTime
        if isinstance(reply := self._ranks[rank].recv(), str):
            raise FastCkptError(f"a trial failed on rank {rank}: {reply}")
        return reply


@contextlib.contextmanager
def storage_trials(directory: str, ranks: int, deadline: float) -> Iterator[StorageTrials]:
    """Leaves no process and no file. Enter it before starting any thread: it forks."""
    _config(DEFAULT)  # a bad variable or config file stops us here
    if not is_url(directory):
        os.stat(os.path.join(directory, ""))
    with contextlib.ExitStack() as cleanup:
        scratch = cleanup.enter_context(scratch_in(directory, "fast-ckpt-tune-"))
        cleanup.enter_context(_sharing_the_node(ranks))
        # A bucket's client has threads of its own, and hangs in a fork of a process that has used it.
        context = (
            multiprocessing.get_context("spawn") if is_url(directory) else multiprocessing.get_context("fork")
        )
        ends = list[Connection]()
        for rank in range(ranks):
            ours, theirs = context.Pipe()
            ends.append(cleanup.enter_context(ours))
            process = context.Process(target=serve, args=(theirs, ends, scratch, rank), daemon=True)
            process.start()
            theirs.close()
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
        yield StorageTrials(scratch, ends, deadline)


@contextlib.contextmanager
def _sharing_the_node(ranks: int) -> Iterator[None]:
    """Automatic settings read this from the launcher."""
    before = os.environ.get("LOCAL_WORLD_SIZE")
    os.environ["LOCAL_WORLD_SIZE"] = str(ranks)
    try:
        yield
    finally:
        del os.environ["LOCAL_WORLD_SIZE"]
        if before is not None:
            os.environ["LOCAL_WORLD_SIZE"] = before


def _config(settings: Settings) -> FastCkptConfig:
    return FastCkptConfig(**{name: value or "auto" for name, value in settings._asdict().items()})
