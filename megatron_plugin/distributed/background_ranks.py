"""Agreement from a background thread, through the rendezvous store, apart from training's collectives."""

import contextlib
import itertools
import json
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..errors import FastCkptError, SaveError, describe
from ..util.torch_private import rendezvous_store
from .ranks import Ranks, on_every_rank, shared_failure, some, whose_failure

T = TypeVar("T")

_FIRST_LOOK_S, _SLOWEST_LOOK_S, _SLOWEST_LOOK_PER_RANK_S = 0.0005, 0.01, 0.0001


class BackgroundRanks(Ranks):
    """The same ranks, for what is left of one save. `name` is the same on all, and new to the job."""

    def __init__(self, ranks: Ranks, name: str, timeout: float) -> None:
        self.rank, self.size, self._group = ranks.rank, ranks.size, ranks._group
        self._store: Any = rendezvous_store() if self.size > 1 else None
        self._members = dist.get_process_group_ranks(self._group) if self.size > 1 else []
        self._keys = (f"fast_ckpt/{name}/{number}" for number in itertools.count())
        self._timeout = timeout

    def check_alive(self, doing: str) -> None:
        """It needs no process group."""

    def agree(
        self,
        error: BaseException | None,
        *values: int,
        doing: str,
        timeout: float | None = None,
        raises: type[FastCkptError] = SaveError,
        on_interrupt: Callable[[BaseException], None] | None = None,  # No signal reaches this thread.
    ) -> list[int]:
        def join(rows: list[Any]) -> Any:
            return [report for report, *_ in rows if report], [
                max(column) for column in list(zip(*rows, strict=True))[1:]
            ]

        mine = error and whose_failure(error, self._members[self.rank] if self._members else None)
        failures, maxima = self._exchange([mine, *map(int, values)], join, doing)
        if failures:
            raise shared_failure(failures, doing, raises) from error
        return maxima

    def summarize(self, row: Sequence[float], summary: Callable[[torch.Tensor], Any], *, doing: str) -> Any:
        return self._exchange(
            row, lambda rows: summary(torch.tensor(rows, dtype=torch.float64, device="cpu")), doing
        )

    def gather_to_first(self, value: T) -> list[T]:
        """The value must be plain data."""
        gathered: list[T] = []
        self._exchange(value, gathered.extend, "gathering the ranks' results")
        return gathered

    def _exchange(self, mine: Any, join: Callable[[list[Any]], Any], doing: str) -> Any:
        """The first rank joins what all have sent, so that the traffic grows with the ranks and no faster."""
        if self.size == 1:
            return join([mine])
        store, key = self._store, next(self._keys)
        try:
            store.append(key, json.dumps([self.rank, mine]) + ",")
            store.add(f"{key}/in", 1)
            if self.is_first and self._wait(lambda: store.add(f"{key}/in", 0) == self.size):
                store.set(f"{key}/out", json.dumps(join([row for _, row in sorted(self._sent(key).items())])))
            elif self.is_first or not self._wait(lambda: store.check([f"{key}/out"])):
                sent = self._sent(key)
                silent = [f"rank {member}" for n, member in enumerate(self._members) if n not in sent]
                raise RuntimeError(f"no answer from {some(silent or [f'rank {self._members[0]}'])}")
            result = json.loads(store.get(f"{key}/out"))
            store.add(f"{key}/in", 1)
        except RuntimeError as error:
            raise on_every_rank(SaveError(f"{doing} failed: {describe(error)}")) from error
        with contextlib.suppress(RuntimeError):  # not every store can delete
            # The first rank may host the store, so it must not leave before the others have read.
            if self.is_first and self._wait(lambda: store.add(f"{key}/in", 0) == 2 * self.size):
                for suffix in ("", "/in", "/out"):
                    store.delete_key(key + suffix)
        return result

    def _sent(self, key: str) -> dict[int, Any]:
        return dict(json.loads(b"[%s]" % self._store.get(key)[:-1]))

    def _wait(self, is_there: Callable[[], bool]) -> bool:
        """Polls, as a blocking wait would keep other threads from the store."""
        deadline, pause = time.monotonic() + self._timeout * 1.25, _FIRST_LOOK_S
        while not is_there():
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(2 * pause, _SLOWEST_LOOK_S + self.size * _SLOWEST_LOOK_PER_RANK_S)
        return True
