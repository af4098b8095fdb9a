"""The few collectives that saving and loading need. All run on the calling thread."""

import itertools
import socket
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .errors import DamagedCheckpointError, FastCkptError, SaveError, describe

T = TypeVar("T")

# One width for every agreement, so that any of them can carry a failure.
_AGREEMENT_WIDTH = 4
_FAILURES_SHOWN = 4
_ROLL_CALL_S = 3.0
_roll_calls = itertools.count()


def rank() -> int:
    return dist.get_rank() if dist.is_available() and dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def agree(
    error: BaseException | None,
    *values: int,
    doing: str,
    timeout: float | None,
    raises: type[FastCkptError] = SaveError,
) -> list[int]:
    """Return the maximum over all ranks of each non-negative value, or raise everywhere if any rank failed.

    Costs one fixed-size all-reduce unless something failed. `doing` starts the error's message.
    With `timeout=None` the process group's own timeout applies.
    """
    row = [int(error is not None), *values]
    if world_size() > 1:
        tensor = torch.tensor(row + [0] * (_AGREEMENT_WIDTH - len(row)), dtype=torch.int64, device=_device())
        _run(lambda: dist.all_reduce(tensor, dist.ReduceOp.MAX, async_op=True), doing, timeout, raises)
        row = tensor.tolist()[: len(row)]
    if row[0]:
        raise _shared_failure(error, doing, raises) from error
    return row[1:]


def attempt(action: Callable[[], T]) -> tuple[T | None, Exception | None]:
    """Run one rank's part of a step, keeping its error for `agree`: raising alone would strand the others."""
    try:
        return action(), None
    except Exception as error:
        return None, error


def gather_rows(
    row: Sequence[float], *, doing: str, timeout: float | None, alone: bool = False
) -> torch.Tensor:
    """Every rank's row of numbers, one row per rank, in one fixed-size collective. `alone` asks no other."""
    if alone or world_size() == 1:
        return torch.tensor([row], dtype=torch.float64, device="cpu")
    mine = torch.tensor(row, dtype=torch.float64, device=_device())
    rows = mine.new_empty(world_size() * len(row))
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed by torch
    _run(lambda: gather(rows, mine, async_op=True), doing, timeout, SaveError)
    return rows.cpu().view(world_size(), len(row))


def gather_to_first(value: T) -> list[T]:
    """Every rank's value on rank 0, and nothing elsewhere. Pickles."""
    if world_size() == 1:
        return [value]
    gathered: list[Any] | None = [None] * world_size() if rank() == 0 else None
    dist.gather_object(value, gathered, dst=0)
    return gathered or []


def from_first(value: T) -> T:
    """Rank 0's value on every rank. Pickles."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, src=0)
    return box[0]


def _device() -> torch.device:
    if "cpu:" in dist.get_backend_config():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


def _run(start: Callable[[], Any], doing: str, timeout: float | None, raises: type[FastCkptError]) -> None:
    try:
        work = start()
        work.wait() if timeout is None else work.wait(timedelta(seconds=timeout))
    except RuntimeError as error:
        raise raises(f"{doing} failed: {_roll_call()} ({str(error).splitlines()[0]})") from error


def _roll_call() -> str:
    """Name the ranks that are gone. A broken collective can't, but the rendezvous store still works."""
    key = f"megatron_fast_ckpt/roll_call/{next(_roll_calls)}"
    try:
        store: Any = dist.distributed_c10d._get_default_store()
        store.append(key, f"{rank()},")
        time.sleep(_ROLL_CALL_S)
        present = {int(name) for name in store.get(key).decode().split(",") if name}
    except RuntimeError:
        return "no answer from the rendezvous store, which rank 0 or its launcher hosts"
    missing = [f"rank {other}" for other in range(world_size()) if other not in present]
    return f"no answer from {_some(missing)}" if missing else "a collective broke, though all ranks are alive"


def _some(items: Sequence[str]) -> str:
    more = len(items) - _FAILURES_SHOWN
    return "; ".join(items[:_FAILURES_SHOWN]) + (f"; and {more} more" if more > 0 else "")


def _shared_failure(error: BaseException | None, doing: str, raises: type[FastCkptError]) -> FastCkptError:
    mine = error and (
        isinstance(error, DamagedCheckpointError),
        f"rank {rank()} ({socket.gethostname()}): {describe(error)}",
    )
    reports: list[Any] = [mine] * world_size()
    if world_size() > 1:
        dist.all_gather_object(reports, mine)
    failures = [report for report in reports if report]
    kind = DamagedCheckpointError if any(damaged for damaged, _ in failures) else raises
    return kind(f"{doing} failed on {_some([text for _, text in failures])}")
