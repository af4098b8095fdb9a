"""A checkpoint as the ranks of one load see it. Together they read its index, and each of its bytes, once."""

import enum
import hashlib
import os
import pickle
import socket
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from ..config import FastCkptConfig
from ..distributed.ranks import Ranks, attempt
from ..engine import read_order
from ..engine.exchange import Exchange
from ..engine.read_job import ReadJob
from ..engine.reader import Request
from ..engine.replicas import shares_of_each_rank
from ..engine.resources import shared_resources
from ..errors import LoadError
from ..format.index import Index, parse_index
from ..format.metadata import METADATA, check_trailer
from ..runs.replacing import ReplacementGuard
from ..stores.base import Store
from ..stores.node import NodeStore
from ..util.paths import is_url
from ..util.threads import in_thread
from .index_parts import Lookup, Wishes, index_of

T = TypeVar("T")
# The reads in the order of the plan, and the groups of them whose order matters.
MakeReads = Callable[[], tuple[list[Request], list[list[Request]]]]

# Up to this size, it is quicker for each rank to parse all of `.metadata` than for the first to answer them.
_WHOLE_METADATA_BYTES = 4 << 20


class Sharing(enum.IntEnum):
    """What one rank's load allows. The strictest rank decides for all."""

    ALL = 0
    WITH_WHOLE_INDEX = 1
    ONLY_WHOLE_INDEX = 2


class Source:
    """With `ranks`, making it and calling any method is collective, and a failure is raised on all of them.

    Without, nothing is. Ranks that turn out to see different checkpoints each read their own.
    """

    def __init__(
        self,
        store: Store,
        ranks: Ranks | None,
        began: ReplacementGuard | None = None,
        *,
        sharing: Sharing = Sharing.ALL,
    ) -> None:
        self.store, self._ranks = store, ranks
        self.index_of_first: Index | None = None  # on the first rank, if the others get parts of it
        guard, error = attempt(lambda: began or ReplacementGuard(store))
        seen = _number(f"{store.path} {guard and guard.mark}")
        # The local tier's disks are not shared, so its ranks count as one node, and exchange nothing.
        host = 0 if isinstance(store, NodeStore) else _number(socket.gethostname())
        most_seen, least_seen, last_host, first_host, self._sharing = self.agree(
            error, seen, -seen, host, -host, sharing
        )
        assert guard
        self.began = guard
        self._together = (
            ranks if ranks and ranks.size > 1 and most_seen == -least_seen and guard.mark else None
        )
        # On one node, the page cache serves replicas sooner than another rank could.
        is_worth_it = last_host != -first_host or is_url(store.path)
        can_exchange = self._together and self._together.can_send_blocks
        self.exchanges = bool(is_worth_it and can_exchange and self._sharing != Sharing.ONLY_WHOLE_INDEX)

    def agree(self, error: Exception | None, *values: int) -> list[int]:
        if self._ranks:
            return self._ranks.agree(error, *values, doing=f"loading {self.store.path}", raises=LoadError)
        if error:
            raise error
        return list(values)

    def on_each(self, action: Callable[[], T]) -> T:
        result: Any
        result, error = attempt(action)
        self.agree(error)
        return result

    def read_ahead(self, read: Callable[[], T]) -> Future[T]:
        """Start what a later `read_once` needs, on the ranks that will run that."""
        return Future() if self._together and not self._together.is_first else in_thread(read)

    def read_once(self, read: Callable[[], T]) -> T:
        """Every rank gets what the first has read."""
        together = self._together
        result: Any = self.on_each(
            lambda: self.began.explaining_damage(read) if not together or together.is_first else None
        )
        return together.from_first(result) if together else result

    def metadata(self) -> bytes | None:
        """The content of `.metadata`, or None if it is so large that each rank must call `index_part`."""

        def read() -> bytes | None:
            content, path = self.store.read_metadata(), self.store.path_of(METADATA)
            if self._together and self._sharing == Sharing.ALL and len(content) > _WHOLE_METADATA_BYTES:
                index, _ = attempt(lambda: parse_index(content, path))  # The caller judges a failure.
                if index and not index.transformed:
                    self.index_of_first = index
                    return None
            check_trailer(content, path)
            return content

        return self.read_once(read)

    def index_part(self, wishes: Wishes) -> Index:
        assert self._together
        pickles = self._together.gather_to_first(pickle.dumps(wishes))

        def answer() -> list[bytes]:
            if not self.index_of_first:
                return []
            lookup = Lookup(self.index_of_first)  # Replicas have equal wishes.
            parts = {asked: pickle.dumps(lookup.part_for(pickle.loads(asked))) for asked in set(pickles)}
            return [parts[asked] for asked in pickles]

        return index_of(pickle.loads(self._together.scatter_from_first(self.on_each(answer))))

    def read(self, config: FastCkptConfig, make_reads: MakeReads, *, shared: bool = False) -> int:
        """Fill the reads' targets, and return the bytes that this rank has read from storage.

        `shared` says that other ranks want the same bytes.
        """
        ranks = self._together if self.exchanges else None

        def plan() -> tuple[ReadJob, list[list[Request]]]:
            job = ReadJob(shared_resources(config), self.store, shared=shared and not ranks)
            return job, read_order.passes(job, *make_reads())

        def read_alone() -> int:
            job, passes = plan()
            job.run(*passes)
            return job.nbytes

        if ranks:
            return self._read_together(ranks, *self.on_each(plan))
        return self.on_each(lambda: self.began.unless_replaced(read_alone))

    def _read_together(self, ranks: Ranks, job: ReadJob, passes: list[list[Request]]) -> int:
        count, any_is_on_host = self.agree(None, len(passes), not _loads_to_own_gpu(passes[0]))
        device = ranks.device_for_blocks(prefers_gpu=not any_is_on_host)
        passes = passes + [[]] * (count - len(passes))
        return sum(self._exchange(ranks, job, requests, device) for requests in passes) + job.nbytes

    def _exchange(self, ranks: Ranks, job: ReadJob, requests: list[Request], device: torch.device) -> int:
        """One pass. Returns the bytes that this rank has read for others too."""

        def begin() -> tuple[Exchange, bytes]:
            (exchange := Exchange(job.reading)).prepare(device)
            return exchange, pickle.dumps(exchange.offer(requests))

        exchange, offers = self.on_each(lambda: self.began.explaining_damage(begin))
        gathered = ranks.gather_to_first(offers)  # They stay pickles, which take a tenth of the memory.
        shares = ranks.scatter_from_first(
            self.on_each(lambda: shares_of_each_rank(map(pickle.loads, gathered)))
        )
        self.on_each(lambda: self.began.unless_replaced(lambda: job.run(exchange.run(ranks, shares))))
        return exchange.nbytes


def _loads_to_own_gpu(requests: list[Request]) -> bool:
    """Then its current device is surely not another rank's, which NCCL would refuse."""
    devices = {target.device for request in requests for target, _ in request.targets if target.is_cuda}
    return bool(devices) and devices == {torch.device("cuda", torch.cuda.current_device())}


def _number(text: str) -> int:
    return int.from_bytes(hashlib.blake2s(os.fsencode(text), digest_size=7).digest())
