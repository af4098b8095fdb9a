"""The few collectives that saving and loading need. All run on the calling thread."""

import collections
import contextlib
import os
import socket
import time
import zlib
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..errors import DamagedCheckpointError, FastCkptError, SaveError, describe
from ..util.notices import warn
from ..util.torch_private import rendezvous_store
from .pickles import in_pieces

T = TypeVar("T")

# One width for every agreement, so that any of them can carry a failure.
_AGREEMENT_WIDTH = 6
_FAILURES_SHOWN = 4
_ROLL_CALL_S = 3.0
# A rank that is writing meets the others every 15 s, and may then wait a while before it answers.
LATEST_ARRIVAL_S = 20.0
_GLOO_WAIT = timedelta(seconds=0.25)
# A rank whose storage hangs gives up after the timeout, and must still find the others waiting.
_GRACE_S = 5.0
# Where no timeout applies, the ranks that are waited for are named before NCCL's watchdog ends the job.
_PATIENCE_S = 120.0
_collectives = collections.Counter[str]()  # by group, so the same on all of its ranks


def rank() -> int:
    """This process's rank in the whole job."""
    return dist.get_rank() if _is_distributed() else 0


def attempt(action: Callable[[], T]) -> tuple[T | None, Exception | None]:
    """Run one rank's part of a step, keeping its error for `agree`: raising alone would strand the others."""
    try:
        return action(), None
    except Exception as error:
        return None, error


class Ranks:
    """The ranks that save or load together: a process group, by default the world, or this process `alone`.

    They are fixed when this is made, so that a group that is destroyed later is not taken for a job of one.
    If the world's group is made again with the same ranks, the new one takes its place.
    """

    def __init__(self, group: dist.ProcessGroup | None = None, *, alone: bool = False) -> None:
        self._group = None if alone or not _is_distributed() else group or dist.group.WORLD
        if self._group and dist.get_backend(self._group) == "fake":  # its collectives exchange nothing
            self._group = None
        self._is_world = self._group is not None and self._group is dist.group.WORLD
        self.rank = dist.get_rank(self._group) if self._group else 0
        self.size = dist.get_world_size(self._group) if self._group else 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    @property
    def name(self) -> str:
        """The same on all of them."""
        return self._group.group_name if self._group else "alone"

    @property
    def group(self) -> dist.ProcessGroup | None:
        return self._group

    @property
    def can_send_blocks(self) -> bool:
        """Whether two of them can talk without the others."""
        backends = dist.get_backend_config(self._group)
        return "cpu:gloo" in backends or backends == "cuda:nccl"

    def device_for_blocks(self, *, prefers_gpu: bool) -> torch.device:
        if prefers_gpu and "cuda:nccl" in dist.get_backend_config(self._group):
            return torch.device("cuda", torch.cuda.current_device())
        return self._device("loading", FastCkptError)

    def in_job(self, member: int) -> int:
        return dist.get_global_rank(self._group, member) if self._group else rank()

    def check_alive(self, doing: str) -> None:
        if self.size > 1:
            self._device(doing, SaveError)

    def agree(
        self,
        error: BaseException | None,
        *values: int,
        doing: str,
        timeout: float | None = None,
        raises: type[FastCkptError] = SaveError,
        on_interrupt: Callable[[BaseException], None] | None = None,
    ) -> list[int]:
        """Return each value's maximum over the ranks, or raise everywhere if any has failed.

        Costs one fixed-size all-reduce unless something failed. `doing` starts the error's message.
        Without a `timeout`, the process group's own applies. With `on_interrupt`, a signal handler's
        exception goes there and the wait continues briefly, so that the ranks' collectives stay in step.
        """
        row = [int(error is not None), *values]
        if self.size > 1:
            padded = row + [0] * (_AGREEMENT_WIDTH - len(row))
            tensor = torch.tensor(padded, dtype=torch.int64, device=self._device(doing, raises))
            self._run(
                dist.all_reduce,
                tensor,
                dist.ReduceOp.MAX,
                doing=doing,
                timeout=timeout,
                raises=raises,
                on_interrupt=on_interrupt,
            )
            row = tensor.tolist()[: len(row)]
        if row[0]:
            raise self._shared_failure(error, doing, raises) from error
        return row[1:]

    def have_the_same(self, text: str, *, doing: str) -> bool:
        mark = zlib.crc32(os.fsencode(text))
        highest, negated_lowest = self.agree(None, mark, -mark, doing=doing)
        return highest == -negated_lowest

    def on_each(self, action: Callable[[], T], *, doing: str, raises: type[FastCkptError] = SaveError) -> T:
        """This rank's result, once `action` has succeeded on all."""
        result: Any
        result, error = attempt(action)
        self.agree(error, doing=doing, raises=raises)
        return result

    def on_first(self, action: Callable[[], T], *, doing: str, raises: type[FastCkptError] = SaveError) -> T:
        """The first rank's result on every rank, so that all agree, and storage is asked once. Pickles."""
        result: Any = self.on_each(action if self.is_first else lambda: None, doing=doing, raises=raises)
        return self.from_first(result)

    def gather_rows(self, row: Sequence[float], *, doing: str) -> torch.Tensor:
        """Every rank's row of numbers, one row per rank, in one fixed-size collective."""
        if self.size == 1:
            return torch.tensor([row], dtype=torch.float64, device="cpu")
        mine = torch.tensor(row, dtype=torch.float64, device=self._device(doing, SaveError))
        rows = mine.new_empty(self.size * len(row))
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed by torch
        self._run(gather, rows, mine, doing=doing, timeout=None, raises=SaveError)
        return rows.cpu().view(self.size, len(row))

    def summarize(self, row: Sequence[float], summary: Callable[[torch.Tensor], Any], *, doing: str) -> Any:
        """`summary` of all ranks' rows, which must be plain data."""
        return summary(self.gather_rows(row, doing=doing))

    def scatter_from_first(self, values: list[T]) -> T:
        """Each rank's own of the first rank's values. Pickles."""
        box: list[Any] = values[:1] or [None]
        if self.size > 1:
            with in_pieces():
                dist.scatter_object_list(
                    box, values if self.is_first else None, group=self._group, group_src=0
                )
        return box[0]

    def gather_to_first(self, value: T) -> list[T]:
        """Every rank's value on the first rank, and nothing elsewhere. Pickles."""
        if self.size == 1:
            return [value]
        gathered: list[Any] | None = [None] * self.size if self.is_first else None
        with in_pieces():
            dist.gather_object(value, gathered, group=self._group, group_dst=0)
        return gathered or []

    def from_first(self, value: T) -> T:
        """The first rank's value on every rank. Pickles."""
        box = [value]
        if self.size > 1:
            with in_pieces():
                dist.broadcast_object_list(box, group=self._group, group_src=0)
        return box[0]

    def _device(self, doing: str, raises: type[FastCkptError]) -> torch.device:
        if self._is_world and _is_distributed() and (rank(), dist.get_world_size()) == (self.rank, self.size):
            self._group = dist.group.WORLD
        try:
            backends = dist.get_backend_config(self._group)
        except (ValueError, TypeError):  # which one depends on torch's version
            cause = f"its process group was destroyed, and it needs all {self.size} ranks"
            advice = "Wait for every save before destroy_process_group()"
            raise on_every_rank(raises(f"{doing} failed: {cause}. {advice}")) from None
        if "cpu:" in backends:
            return torch.device("cpu")
        return torch.device("cuda", torch.cuda.current_device())

    def _run(
        self,
        collective: Any,
        *arguments: Any,
        doing: str,
        timeout: float | None,
        raises: type[FastCkptError],
        on_interrupt: Callable[[BaseException], None] | None = None,
    ) -> None:
        _collectives[self.name] += 1
        key, started = f"fast_ckpt/roll_call/{self.name}/{_collectives[self.name]}", time.monotonic()
        try:
            work = collective(*arguments, group=self._group, async_op=True)
            try:
                self._poll(work, key, doing, timeout, on_device=_is_on_device(arguments[0]))
            except BaseException as interruption:
                if isinstance(interruption, RuntimeError) or not on_interrupt:
                    raise
                on_interrupt(interruption)
                self._poll(work, key, doing, LATEST_ARRIVAL_S, on_device=_is_on_device(arguments[0]))
            work.wait()
        except RuntimeError as error:
            self._answer_roll_call(key)
            with contextlib.suppress(RuntimeError):
                rendezvous_store().set(f"{key}/broken", "1")
            time.sleep(_ROLL_CALL_S)
            # One rank is enough to break a collective, and the others may still be busy with their writes.
            while len(self._missing(key) or ()) > 1 and time.monotonic() - started < LATEST_ARRIVAL_S:
                time.sleep(_ROLL_CALL_S)
            cause = f"{self._absent(key)} ({str(error).splitlines()[0]})"
            raise on_every_rank(raises(f"{doing} failed: {cause}")) from error

    def _poll(self, work: Any, key: str, doing: str, timeout: float | None, *, on_device: bool) -> None:
        """NCCL's own wait aborts the communicator at a timeout, and without one does not wait at all."""
        started, has_answered, has_warned, looked_at = time.monotonic(), False, False, 0.0
        while not work.is_completed():
            waited = time.monotonic() - started
            if waited > _ROLL_CALL_S and not has_answered:  # early, so that one that came late is not blamed
                has_answered = True
                self._answer_roll_call(key)
            if timeout is not None and waited > timeout + _GRACE_S:
                raise RuntimeError(f"waited {waited:.0f} s, past the timeout setting")
            if (
                timeout is None and waited > looked_at + _ROLL_CALL_S
            ):  # Only a dead rank's neighbours notice it.
                looked_at = waited
                if _is_noted(f"{key}/broken") and not work.is_completed():
                    raise RuntimeError("another rank has seen the collective break")
            if timeout is None and waited > _PATIENCE_S and not has_warned and self.is_first:
                has_warned = True
                warn(f"{doing} is still waiting: {self._absent(key)}")
            if on_device:
                time.sleep(min(0.01, waited / 16))
            else:
                with contextlib.suppress(RuntimeError):  # gloo's harms nothing, and a failure is raised again
                    work.wait(_GLOO_WAIT)

    def _answer_roll_call(self, key: str) -> None:
        """A broken collective can't name the ranks that are gone, but the rendezvous store still works."""
        with contextlib.suppress(RuntimeError):
            rendezvous_store().append(key, f"{rank()},")

    def _missing(self, key: str) -> list[str] | None:
        """None if the store is gone too."""
        try:
            present = {int(name) for name in rendezvous_store().get(key).decode().split(",") if name}
        except RuntimeError:
            return None
        return [f"rank {n}" for n in dist.get_process_group_ranks(self._group) if n not in present]

    def _absent(self, key: str) -> str:
        if (missing := self._missing(key)) is None:
            return "no answer from the rendezvous store, which rank 0 or its launcher hosts"
        return f"no answer from {some(missing)}" if missing else "a collective broke, but all ranks are alive"

    def _shared_failure(
        self, error: BaseException | None, doing: str, raises: type[FastCkptError]
    ) -> FastCkptError:
        mine = error and whose_failure(error)
        reports: list[Any] = [mine] * self.size
        if self.size > 1:
            with in_pieces():
                dist.all_gather_object(reports, mine, group=self._group)
        return shared_failure([report for report in reports if report], doing, raises)


def whose_failure(error: BaseException, own_rank: int | None = None) -> tuple[bool, str]:
    """Whether it is damage, and its text."""
    where = f"rank {rank() if own_rank is None else own_rank} ({socket.gethostname()})"
    return isinstance(error, DamagedCheckpointError), f"{where}: {describe(error)}"


def shared_failure(
    failures: list[tuple[bool, str]], doing: str, raises: type[FastCkptError]
) -> FastCkptError:
    kind = DamagedCheckpointError if any(damaged for damaged, _ in failures) else raises
    error = kind(f"{doing} failed on {some([text for _, text in failures])}")
    error.was_agreed = True
    return on_every_rank(error)


def on_every_rank(error: FastCkptError) -> FastCkptError:
    error.is_on_every_rank = True
    return error


def _is_noted(key: str) -> bool:
    try:
        return bool(rendezvous_store().check([key]))
    except RuntimeError:  # The collective may still end.
        return False


def _is_on_device(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def some(items: Sequence[str]) -> str:
    more = len(items) - _FAILURES_SHOWN
    return "; ".join(items[:_FAILURES_SHOWN]) + (f"; and {more} more" if more > 0 else "")
